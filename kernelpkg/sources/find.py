"""Resolve a MODULE argument: a built-in name, a path, `name==version` or a provider's name."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import FormatError, InputError
from kernelpkg.files import list_folder, read_users_file
from kernelpkg.model import limits, user_toml
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import Host, Target
from kernelpkg.model.lockfile import Pin, Pins, parse_lock
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.model.names import split_pin
from kernelpkg.sources.local import Sources, load_sources

# Gives a name's sources for a target, whose `cuda` is None where the host has not declared one,
# and for a CPU, which is None for this machine's.
Provider = Callable[[str, Target, str | None], Sources]

_PACKAGE = Path(__file__).parents[1]
_MOST_FOLDERS = 20_000
_providers: dict[str, Provider] = {}


class Wanted(NamedTuple):
    """A module for one host, identified by its `sources` or, without them, by `name==version`."""

    name: str
    version: str
    sources: Sources | None = None
    argument: str = ""  # the MODULE that names it on a command line, if one does
    flags: tuple[str, ...] = ()  # the --registry, --arch, --cuda and --lock that it was asked with

    def command(self, subcommand: str, *more: str) -> str:
        """Return the kernelpkg command line for this module, as a hint prints it."""
        import shlex  # a hit does not need it

        module = self.argument or ("MODULE" if self.sources else f"{self.name}=={self.version}")
        return shlex.join(["kernelpkg", subcommand, module, *self.flags, *more])

    @staticmethod
    def of(sources: Sources) -> "Wanted":
        return Wanted(sources.manifest.name, sources.manifest.version, sources)


class Spec(NamedTuple):
    """A module as the user named it. With no `sources` or `provider`, it is `name==version`."""

    name: str
    version: str = ""
    sources: Sources | None = None
    argument: str = ""
    flags: tuple[str, ...] = ()
    provider: Provider | None = None

    def __str__(self) -> str:
        return self.name if self.sources or self.provider else f"{self.name}=={self.version}"

    def at(self, arch: Arch | None, cuda: Cuda | None, cpu: str | None = None) -> Wanted:
        if self.provider:
            sources = self.provider(self.name, Target(arch, cuda), cpu)
            return Wanted.of(sources)._replace(argument=self.name, flags=self.flags)
        return Wanted(self.name, self.version, self.sources, self.argument, self.flags)

    def on(self, host: Host) -> Wanted:
        return self.at(host.arch, host.cuda, host.fact("cpu"))


def register_provider(namespace: str, provider: Provider) -> None:
    """Make `provider` supply the sources of every name that starts with `namespace/`."""
    _providers[namespace] = provider


def is_provided(name: str) -> bool:
    namespace, slash, _ = name.partition("/")
    return bool(slash) and namespace in _providers


def builtin_folder() -> Path:
    """Return the built-in manifests' folder: in the package, or beside it in a checkout."""
    packaged = _PACKAGE / "manifests"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "manifests"


def builtin_names() -> list[str]:
    folder = builtin_folder()
    return [name for name in list_folder(folder) if (folder / name / FILE_NAME).is_file()]


def read_pins(lock: Path | None) -> tuple[Pin, ...] | None:
    """Return the lock file's bundles, or None if there is no lock file."""
    if lock is None:
        return None
    try:
        return parse_lock(read_users_file(lock, limits.LOCK_FILE_BYTES), str(lock))
    except FormatError as error:
        raise InputError(error.message, error.hint or "write the lock file again") from None


def find_all(texts: Sequence[str], pins: Pins = None) -> list[Spec]:
    """Find each MODULE. With none, return the lock file's modules, or else the built-in ones."""
    if not texts and pins is not None:
        return list(dict.fromkeys(Spec(pin.name, pin.version) for pin in pins))
    specs = (spec for text in texts or builtin_names() for spec in find(text, pins))
    distinct = {(s.name, s.version, s.sources and s.sources.roots["."]): s for s in specs}
    return list(distinct.values())


def find(text: str, pins: Pins = None) -> list[Spec]:
    """Return the modules that `text` names. `topk` is the built-in one, and `./topk` a path."""
    if text in builtin_names():
        return [_from_file(builtin_folder() / text / FILE_NAME)._replace(argument=text)]
    path = os.path.expanduser(text)
    if "://" in text and not os.path.exists(path):  # not quoted: it may hold a password
        raise InputError("a URL was given in place of a module", "put --registry before it")
    if "==" in text and not os.path.exists(path):
        return [Spec(*split_pin(text))]
    if is_provided(text) and not _is_manifest(path):
        return [Spec(text, provider=_providers[text.partition("/")[0]])]
    versions = sorted({pin.version for pin in pins or () if pin.name == text})
    if versions and not _is_manifest(path):
        return [Spec(text, version) for version in versions]
    if os.path.isdir(path):
        return [_from_file(file) for file in manifests_in(path)]
    if os.path.exists(path):
        return [_from_file(Path(path))]
    names = {*builtin_names(), *(pin.name for pin in pins or ())}
    hint = f"name a manifest, a folder or NAME==VERSION, or {user_toml.nearest(text, names)}"
    raise InputError(f"unknown module {text!r}", user_toml.suggest(text, names) or hint)


def _is_manifest(path: str) -> bool:
    return path.endswith(".toml") or os.path.isfile(f"{path}/{FILE_NAME}")


def _from_file(path: Path) -> Spec:
    sources = load_sources(path)
    return Spec(sources.manifest.name, sources.manifest.version, sources, os.path.abspath(path))


def manifests_in(top: str) -> list[Path]:
    """Return the manifests under `top`. The search does not go below a folder that has one."""
    found = []
    for count, (folder, subfolders, files) in enumerate(os.walk(top, followlinks=True)):
        if count == _MOST_FOLDERS:
            raise InputError(f"{top} has more than {_MOST_FOLDERS:,} folders", "name a smaller one")
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if FILE_NAME in files:
            found.append(Path(folder, FILE_NAME))
            subfolders.clear()
    if not found:
        raise InputError(f"{top} holds no {FILE_NAME}", "`kernelpkg init FILE.cu` writes one")
    return found
