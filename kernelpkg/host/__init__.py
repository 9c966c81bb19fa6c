"""What this machine has: its GPUs and its software."""
