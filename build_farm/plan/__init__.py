"""Choose what to build: the cells of a matrix, and the toolchain for each."""
