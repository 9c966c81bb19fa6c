"""Other projects' JIT compilers, served from kernelpkg."""
