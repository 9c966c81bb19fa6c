"""Unpacked bundles on this machine. cache/README.md in the repository specifies the layout."""
