"""Find the builds of torch that extensions are compiled against. None of them is imported."""

import glob
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import BuildError
from kernelpkg.host import facts
from kernelpkg.model.arch import Cuda, parse_cuda
from kernelpkg.model.names import is_torch_version

_INSTALLED = "torch"  # the folder of a cache layer that holds a `pip install --target` for each
_WHERE = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
_SITES = ("", "/torch", "/lib/python3*/site-packages/torch")


class Torch(NamedTuple):
    folder: str
    facts: Mapping[str, str]  # what a bundle requires of a host
    cuda: Cuda | None

    @property
    def version(self) -> str:
        return self.facts["torch"]

    def suits(self, cuda: Cuda) -> bool:
        return self.cuda is None or self.cuda.major == cuda.major

    def is_version(self, asked: str) -> bool:
        """Return True if `asked` is its version, which may lack the last numbers and the +part."""
        (release, _, local), (own, _, own_local) = (v.partition("+") for v in (asked, self.version))
        return bool(re.match(rf"{re.escape(release)}(?!\d)", own)) and local in ("", own_local)


def each_asked(values: Sequence[str]) -> list[str]:
    """Return the values of --torch, with each list of versions split. A path stays whole."""
    asked: list[str] = []
    for value in values:
        words = re.findall(r"[^\s,;]+", value)
        asked += words if all(map(is_torch_version, words)) else [value]
    return list(dict.fromkeys(asked))


def find_torch(
    asked: str | None = None, layers: Sequence[Path] = (), cuda: Cuda | None = None
) -> Torch:
    """Return this Python's torch, or the one that `asked` names by its version or its place.

    Of several with that version, prefer one that suits `cuda`, and then this Python's.
    """
    if asked and not is_torch_version(asked):
        if torch := next(_builds(_folders_at(os.path.expanduser(asked))), None):
            return torch
        raise BuildError(
            f"{asked} is not a version of torch, and no torch is installed there",
            "name a version such as 2.11, a Python, its environment, or a site-packages folder",
        )
    homes = (f"{glob.escape(str(layer))}/{_INSTALLED}/*/torch" for layer in layers if asked)
    installed = (folder for home in homes for folder in sorted(glob.glob(home)))
    found = list(_builds([facts.package_folder("torch") or "", *installed]))
    if fitting := [torch for torch in found if not asked or torch.is_version(asked)]:
        return min(fitting, key=lambda torch: bool(cuda and not torch.suits(cuda)))
    if not asked:
        raise BuildError("it is a torch extension, and this Python has no torch", "install torch")
    hint = "name an environment that has it with --torch"
    if layers:
        target = layers[-1] / _INSTALLED / asked
        pinned = f"{asked}.*" if re.fullmatch(r"\d+\.\d+", asked) else asked
        hint += f", or run `pip install --no-deps --target {shlex.quote(str(target))} "
        hint += f"'torch=={pinned}'`"
    others = ", ".join(dict.fromkeys(torch.version for torch in found)) or "none"
    raise BuildError(f"torch {asked} is not installed; this machine has {others}", hint)


def _builds(folders: Sequence[str]) -> Iterator[Torch]:
    for folder in map(os.path.realpath, filter(None, folders)):
        if found := facts.torch_facts(folder):
            cuda = facts.torch_cuda(folder)
            yield Torch(folder, found, parse_cuda(cuda) if cuda else None)


def _folders_at(place: str) -> list[str]:
    if os.path.isdir(place):
        return [found for site in _SITES for found in sorted(glob.glob(glob.escape(place) + site))]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [place, "-E", "-c", _WHERE]  # -E: this Python's PYTHONPATH is not that one's
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60
        )
        return os.fsdecode(answer.stdout).splitlines()[-1:]
    return []
