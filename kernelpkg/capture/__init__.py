"""Recording what a command compiles, and starting it again from that recording."""
