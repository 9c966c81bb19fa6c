"""Other compilers' caches and tuning results, as `files` bundles.

tools        the table of caches, and what binds each to a host
folder       one cache while a command runs: seeding it, and seeing what was read and added
session      all of them, for one `run` or `record`
recording    what a command added, as a manifest
"""
