"""Code that runs as a command's Python starts. This folder goes on the command's PYTHONPATH.

It uses the standard library alone, because that Python may not have kernelpkg.
"""
