"""List the folders that may hold a CUDA toolkit. Starts no program, so a hit can use it."""

import glob
import os
import re
import sys
from pathlib import Path

from kernelpkg.model.host import version_tuple


def named_folders() -> list[str]:
    """Return the folders that CUDA_HOME and CUDA_PATH name, in that order."""
    return [os.path.abspath(home) for v in ("CUDA_HOME", "CUDA_PATH") if (home := os.getenv(v))]


def wheel_folders() -> list[str]:
    """Return NVIDIA's wheels: CUDA 13's share nvidia/cu13, and CUDA 12's have a folder each."""
    sites = dict.fromkeys(map(os.path.abspath, filter(None, sys.path)))
    return [folder for site in sites for folder in newest_first(site, "nvidia/*")]


def environment_folders() -> list[str]:
    """Return the active conda environment and this Python's own."""
    return list(dict.fromkeys(filter(None, (os.getenv("CONDA_PREFIX"), sys.prefix))))


def system_folders() -> list[str]:
    """Return the toolkits in /usr/local and /opt: the default `cuda`, then the newest first."""
    tops = ("/usr/local", "/opt")
    return [home for top in tops for home in (f"{top}/cuda", *newest_first(top, "cuda?*"))]


def newest_first(top: str | Path, pattern: str) -> list[str]:
    """Return the paths below `top` that match `pattern`, by the version in their names."""

    def version(path: str) -> tuple[tuple[int, ...], str]:
        return version_tuple(re.sub(r"^\D*", "", os.path.basename(path))), path

    return sorted(glob.glob(f"{glob.escape(str(top))}/{pattern}"), key=version, reverse=True)
