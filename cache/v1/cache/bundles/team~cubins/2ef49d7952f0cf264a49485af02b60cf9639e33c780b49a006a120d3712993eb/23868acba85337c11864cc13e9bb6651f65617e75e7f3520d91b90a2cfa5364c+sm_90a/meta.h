// for every host
