"""Decide which task runs where and when, and run it: on this machine, or on Ray."""
