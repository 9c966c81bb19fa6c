"""CUDA compilers: finding them, checking them, choosing one and installing one."""
