"""Compile and link: the tasks that run a compiler, and their inputs and results."""
