"""One module for each outside tool. Importing this package imports none of them."""
