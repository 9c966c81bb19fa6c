"""Find, check, choose and install CUDA compilers."""
