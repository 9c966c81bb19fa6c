"""Resolve a MODULE: a built-in name, a path, `name==version`, a provider's name or an APP."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import FormatError, InputError
from kernelpkg.files import list_folder, read_users_file
from kernelpkg.model import codec, limits, user_toml
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import Host, Target
from kernelpkg.model.lockfile import Pin, Pins, parse_lock
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.model.names import check_name, check_version, is_name, split_pin
from kernelpkg.sources.local import Sources, load_sources

# Gives a name's sources for a target, whose `cuda` is None where the host has not declared one,
# and for a CPU, which is None for this machine's.
Provider = Callable[[str, Target, str | None], Sources]
IsApp = Callable[[str], bool]
# Gives the sources of each module of a set, by its name. A set's modules depend on the target.
SetProvider = Callable[[Target, str | None], Mapping[str, Sources]]

LABEL_FILE = "module.label"  # in a recording, in place of the manifest of a `name==version`

_PACKAGE = Path(__file__).parents[1]
_MOST_FOLDERS = 20_000
_providers: dict[str, Provider] = {}
_sets: dict[str, SetProvider] = {}


class Wanted(NamedTuple):
    """A module for one host, identified by its `sources` or, without them, by `name==version`."""

    name: str
    version: str
    sources: Sources | None = None
    argument: str = ""  # the MODULE that names it on a command line, if one does
    flags: tuple[str, ...] = ()  # the --registry, --arch, --cuda and --lock that it was asked with

    @property
    def is_newest(self) -> bool:
        """True for an APP with no version, which stands for the newest that fits the host."""
        return not (self.version or self.sources)

    @property
    def own_registry(self) -> str:
        return self.sources.manifest.registry if self.sources else ""

    @property
    def filed_as(self) -> tuple[str, ...]:
        """The names under which the cache keeps what it may use: its own registry has a second."""
        if not (self.sources and self.own_registry):
            return (self.name,)
        from kernelpkg.sources.own_registry import filed_as  # most hits do not need it

        return self.name, filed_as(self.sources.manifest)

    def command(self, subcommand: str, *more: str) -> str:
        """Return the kernelpkg command line for this module, as a hint prints it."""
        import shlex  # a hit does not need it

        module = self.argument or ("MODULE" if self.sources else f"{self.name}=={self.version}")
        return shlex.join(["kernelpkg", subcommand, module, *self.flags, *more])

    @staticmethod
    def of(sources: Sources) -> "Wanted":
        return Wanted(sources.manifest.name, sources.manifest.version, sources)


class Spec(NamedTuple):
    """A module as the user named it. With no `sources` or `provider`, it is `name==version`.

    With no `version` either, it is an APP.
    """

    name: str
    version: str = ""
    sources: Sources | None = None
    argument: str = ""
    flags: tuple[str, ...] = ()
    provider: Provider | None = None

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" if self.version and not self.sources else self.name

    def at(self, arch: Arch | None, cuda: Cuda | None, cpu: str | None = None) -> Wanted:
        if self.is_set:
            raise InputError(f"{self.name} stands for many modules", "name one of them")
        if self.provider:
            sources = self.provider(self.name, Target(arch, cuda), cpu)
            return Wanted.of(sources)._replace(
                argument=self.argument or self.name, flags=self.flags
            )
        return Wanted(self.name, self.version, self.sources, self.argument, self.flags)

    def on(self, host: Host) -> Wanted:
        return self.at(host.arch, host.cuda, host.fact("cpu"))

    @property
    def is_set(self) -> bool:
        return bool(self.provider) and self.name in _sets

    def members(self, arch: Arch | None, cuda: Cuda | None, cpu: str | None = None) -> list["Spec"]:
        """Return the modules that a set has for a target. Any other spec is its only member."""
        if not self.is_set:
            return [self]

        def provide(name: str, target: Target, cpu: str | None) -> Sources:
            target = Target(arch, target.cuda or cuda)  # a bundle's own arch may have another set
            if sources := _sets[self.name](target, cpu).get(name):
                return sources
            raise InputError(f"{self.name} has no {name} for {target}", "name another target")

        names = _sets[self.name](Target(arch, cuda), cpu)
        return [self._replace(name=name, argument=self.name, provider=provide) for name in names]


def register_provider(namespace: str, provider: Provider) -> None:
    """Make `provider` supply the sources of every name that starts with `namespace/`."""
    _providers[namespace] = provider


def register_set(name: str, provider: SetProvider) -> None:
    """Make `name`, which is in a provider's namespace, stand for a set of modules."""
    _sets[name] = provider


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


def find_all(texts: Sequence[str], pins: Pins = None, is_app: IsApp | None = None) -> list[Spec]:
    """Find each MODULE. With none, return the lock file's modules, or else the built-in ones."""
    if not texts and pins is not None:
        return list(dict.fromkeys(Spec(pin.name, pin.version) for pin in pins))
    specs = (spec for text in texts or builtin_names() for spec in find(text, pins, is_app))
    distinct = {(s.name, s.version, s.sources and s.sources.vendored): s for s in specs}
    return list(distinct.values())


def find(text: str, pins: Pins = None, is_app: IsApp | None = None) -> list[Spec]:
    """Return the modules that `text` names. `topk` is the built-in one, and `./topk` a path.

    `is_app` is asked about a name that nothing else answers to. A caller that takes no APP gets
    only those of a recording's modules that have sources.
    """
    if text in builtin_names():
        return [from_file(builtin_folder() / text / FILE_NAME)._replace(argument=text)]
    path = os.path.expanduser(text)
    if "://" in text and not os.path.exists(path):  # not quoted: it may hold a password
        raise InputError("a URL was given in place of a module", "put --registry before it")
    if "==" in text and not os.path.exists(path):
        if (label := Spec(*split_pin(text))).name in _sets:
            hint = f"name {label.name} alone, or give a lock file that was written for it"
            raise InputError(f"{label.name} is a set, which has no published version", hint)
        return [label]
    if is_provided(text) and not _is_manifest(path):
        return [Spec(text, provider=_providers[text.partition("/")[0]])]
    versions = sorted({pin.version for pin in pins or () if pin.name == text})
    if versions and not _is_manifest(path):
        return [Spec(text, version) for version in versions]
    if is_app and pins is None and is_name(text) and not _holds_manifests(path) and is_app(text):
        return [Spec(text, argument=text)]
    if os.path.exists(path):
        files = manifests_in(path) if os.path.isdir(path) else [Path(path)]
        return [from_file(file) for file in files if is_app or file.name != LABEL_FILE]
    names = {*builtin_names(), *(pin.name for pin in pins or ())}
    hint = f"name a manifest, a folder or NAME==VERSION, or {user_toml.nearest(text, names)}"
    raise InputError(f"unknown module {text!r}", user_toml.suggest(text, names) or hint)


def _is_manifest(path: str) -> bool:
    return path.endswith((".toml", f"/{LABEL_FILE}")) or os.path.isfile(f"{path}/{FILE_NAME}")


def check_app_name(name: str) -> str:
    """Return `name`, or raise if `find` would take it for something else than an APP."""
    if check_name(name) in builtin_names() or is_provided(name) or _is_manifest(name):
        raise InputError(f"{name} names a module, so it cannot name an APP", "choose another name")
    return name


def _holds_manifests(path: str) -> bool:
    """Return True for a manifest or a folder of them. An APP may share its name with a package."""
    try:
        return _is_manifest(path) or bool(os.path.isdir(path) and manifests_in(path))
    except InputError:
        return False


def from_file(path: Path) -> Spec:
    """Return the module that a manifest describes, or that a recording's label file names."""
    if path.name == LABEL_FILE:
        return _read_label(path)
    sources = load_sources(path)
    return Spec(sources.manifest.name, sources.manifest.version, sources, os.path.abspath(path))


def _read_label(path: Path) -> Spec:
    def read(table: codec.Json) -> Spec:
        name, version = (codec.expect(table[key], str) for key in ("name", "version"))
        return Spec(check_name(name), check_version(version))

    data = read_users_file(path, limits.MANIFEST_BYTES)
    try:
        return codec.decode(data, str(path), read, limits.MANIFEST_BYTES, user_toml.parse_toml)
    except FormatError as error:
        raise InputError(error.message, "record it again") from None


def manifests_in(top: str) -> list[Path]:
    """Return the manifests and label files under `top`. The search does not go below a manifest."""
    found = []
    for count, (folder, subfolders, files) in enumerate(os.walk(top, followlinks=True)):
        if count == _MOST_FOLDERS:
            raise InputError(f"{top} has more than {_MOST_FOLDERS:,} folders", "name a smaller one")
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if FILE_NAME in files:
            found.append(Path(folder, FILE_NAME))
            subfolders.clear()
        elif LABEL_FILE in files:
            found.append(Path(folder, LABEL_FILE))
    if not found:
        raise InputError(f"{top} holds no {FILE_NAME}", "`kernelpkg init FILE.cu` writes one")
    return found
