"""Get the cubins that a module embeds. They are part of its recipe key.

A spec has a function that makes them, its factory. Those of FlashInfer run nvcc or NVRTC, which a
pod may lack, so their cubins are kept in a cache that `record` and `run` carry to the pod. Any
other factory is called each time, since nothing says what its cubins depend on.
"""

import functools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernelpkg.adapters.flashinfer.installed import part
from kernelpkg.files import write_atomically, writing_to
from kernelpkg.host import facts
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.model import codec
from kernelpkg.model.arch import Cuda
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.hashing import hash_source

VARIABLE = "KERNELPKG_FLASHINFER_CUBINS"
FOLDER_NAME = "kernelpkg-cubins"

_INDEX = "cubins.json"  # each cubin's hash, by its name
_RECORD = "`kernelpkg record` keeps them, and `kernelpkg run` then serves the module"


class Cubins(NamedTuple):
    folder: str
    paths: Mapping[str, str]  # by the names that they are embedded under


def cubins_of(spec: Any, cuda: Cuda, settings: Settings | None) -> Cubins | None:
    """Return a spec's cubins, or None if it has none. With no settings, no factory is called."""
    if (factory := getattr(spec, "embedded_cubin_factory", None)) is None:
        return None
    key = _key(spec.name, factory, cuda)
    cache = os.environ.get(VARIABLE) or part("jit.env").FLASHINFER_CACHE_DIR / FOLDER_NAME
    kept = Path(cache, key) if key else None
    if kept and (found := _read(kept)):
        return found
    if settings is None or (kept and _forbids_compiling(settings)):
        raise NotCovered("it embeds cubins that FlashInfer has yet to compile", _RECORD)
    began = time.time_ns()
    made = _call(factory, spec.build_dir)
    # Cubins that FlashInfer had already must not appear in the cache, where they would show work.
    is_new = any(modified >= began for _, modified in made.values())
    folder = kept if kept and (is_new or journal.is_recording(settings)) else None
    return _write(folder or spec.build_dir / FOLDER_NAME, {n: made[n][0] for n in made})


def _forbids_compiling(settings: Settings) -> bool:
    is_strict = settings.lock or settings.on_miss == "error"
    return bool(is_strict or os.environ.get("FLASHINFER_DISABLE_JIT"))


def _key(name: str, factory: Any, cuda: Cuda) -> str | None:
    """Return a hash of all that a factory can read, or None unless all of that is FlashInfer's."""
    call = functools.partial(factory)  # which flattens a partial
    module = getattr(call.func, "__module__", None) or ""
    if not module.startswith("flashinfer.") or getattr(call.func, "__closure__", True):
        return None
    package = facts.package_folder("flashinfer") or ""

    def in_package(path: Path) -> str:
        return str(Path(path).resolve().relative_to(package))

    try:
        arguments = json.dumps([call.args, call.keywords], sort_keys=True, default=in_package)
    except (TypeError, ValueError):
        return None
    function = f"{module}.{call.func.__qualname__}"
    release = facts.package_version("flashinfer-python"), facts.lookup("sources:flashinfer")
    return codec.digest_of([name, function, arguments, str(cuda), *release])[:32]


def _call(factory: Any, build_dir: Path) -> dict[str, tuple[bytes, int]]:
    """Return each cubin's content and modification time. One rank at a time compiles them."""
    from filelock import FileLock

    try:
        build_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(build_dir / f"{FOLDER_NAME}.lock"):
            paths = {name: Path(path) for name, path in factory(build_dir).items()}
            made = {name: (p.read_bytes(), p.stat().st_mtime_ns) for name, p in paths.items()}
    except Exception as error:  # FlashInfer calls it again, and reports this in its own way
        reason = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise NotCovered(f"the cubins that it embeds cannot be made ({reason})", _RECORD) from None
    for name in made:
        if not (name.isascii() and name.isidentifier()):
            raise NotCovered(f"it embeds a cubin under {name!r}, which is not a C name")
    return made


def _read(folder: Path) -> Cubins | None:
    """Return the cubins in a folder, or None if any is missing or damaged."""
    try:
        digests = dict(json.loads((folder / _INDEX).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    cubins = _cubins_in(folder, digests)
    is_whole = all(hash_source(path) == digests[name] for name, path in cubins.paths.items())
    return cubins if is_whole else None


def _write(folder: Path, contents: Mapping[str, bytes]) -> Cubins:
    cubins = _cubins_in(folder, contents)
    with writing_to(folder):
        for name, path in cubins.paths.items():
            write_atomically(Path(path), contents[name])
        digests = {name: codec.sha256(content) for name, content in contents.items()}
        write_atomically(folder / _INDEX, json.dumps(digests, sort_keys=True).encode())
    return cubins


def _cubins_in(folder: Path, names: Mapping[str, object]) -> Cubins:
    top = os.path.realpath(folder)
    return Cubins(top, {name: f"{top}/{name}.cubin" for name in names})
