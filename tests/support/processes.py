"""Finding the processes that a test has caused."""

import os
from contextlib import suppress
from pathlib import Path


def mentioning(text):
    """The live processes whose command line or folder holds `text`: a test's own temp folder."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            line = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            if line and str(text) in line + os.readlink(f"/proc/{pid}/cwd"):
                found[int(pid)] = line
    return found
