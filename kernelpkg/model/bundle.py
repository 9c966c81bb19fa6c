"""`bundle.json`: the record of one immutable build result. It holds no label, time or path."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.errors import FormatError
from kernelpkg.model import codec, limits, names
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.host import Target
from kernelpkg.model.identity import Inputs
from kernelpkg.model.manifest import KINDS
from kernelpkg.model.signature import Signature, parse_param

RECORD_NAME = "bundle.json"
LIBRARY_NAME = "module.so"

# The parts of a bundle that a folder holds. None is the part that every host takes.
Parts = frozenset[Arch | None]


class File(NamedTuple):
    sha256: str
    size: int
    arch: Arch | None = None  # in a `files` bundle: only hosts that run this arch take the file


class Kernel(NamedTuple):
    file: str
    params: Signature
    symbol: str = ""  # its name in the file, if that is not its name in the manifest


class Bundle(NamedTuple):
    """A parsed `bundle.json`. Make one with `seal`, or read one with `parse_bundle`."""

    record: bytes
    digest: str
    key: str
    name: str
    kind: str
    recipe: Json
    target: Target
    requires: Mapping[str, str]
    inputs: Inputs
    files: Mapping[str, File]
    kernels: Mapping[str, Kernel]
    libraries: tuple[str, ...]  # the sonames that a `library` links against
    symbols: Mapping[str, tuple[str, ...]]  # by soname: those that a host's copy may lack
    built_with: Json  # for people: the compilers, and what became of each patch

    @property
    def sources_id(self) -> str:
        """Return a hash that is equal for bundles of the same sources, whatever their targets."""
        return codec.digest_of([self.key, dict(self.inputs.files)])

    @property
    def is_app(self) -> bool:
        """True for a version of an APP, which `kernelpkg.model.app` describes."""
        return self.kind == "files" and "app" in self.recipe

    @property
    def parts(self) -> Parts:
        return frozenset({None, *(file.arch for file in self.files.values())})

    def parts_for(self, gpus: Collection[Arch]) -> Parts:
        return frozenset(p for p in self.parts if p is None or any(map(p.runs_on, gpus)))

    def files_in(self, parts: Collection[Arch | None]) -> dict[str, File]:
        """Return these parts' files, sorted by path as they are in a registry's blobs."""
        return {path: file for path, file in sorted(self.files.items()) if file.arch in parts}


def seal(
    name: str,
    recipe: Json,
    target: Target,
    files: Mapping[str, File],
    *,
    inputs: Inputs | None = None,
    requires: Mapping[str, str] = MappingProxyType({}),
    kernels: Mapping[str, Kernel] = MappingProxyType({}),
    libraries: Collection[str] = (),
    symbols: Mapping[str, Collection[str]] = MappingProxyType({}),
    built_with: Json | None = None,
) -> Bundle:
    """Make a build's `bundle.json`, and check it as a downloaded one is checked."""
    document = {
        "name": name,
        "recipe": recipe,
        "target": codec.target_to_json(target),
        "requires": dict(requires),
        "inputs": inputs and inputs.to_json(),
        "files": {
            path: {"sha256": f.sha256, "size": f.size} | ({"arch": str(f.arch)} if f.arch else {})
            for path, f in files.items()
        },
        "kernels": {
            k: {"file": kernel.file, "params": list(map(str, kernel.params))}
            | ({"symbol": kernel.symbol} if kernel.symbol else {})
            for k, kernel in kernels.items()
        },
        "libraries": sorted(libraries),
        "symbols": {soname: sorted(taken) for soname, taken in symbols.items()},
        "built_with": built_with,
    }
    return parse_bundle(codec.encode(codec.without_empty(document)))


def parse_bundle(record: bytes, digest: str | None = None) -> Bundle:
    """Parse a `bundle.json`. If `digest` is given, the bytes must hash to it."""
    actual = codec.sha256(record)
    if digest not in (None, actual):
        raise FormatError(f"{RECORD_NAME} does not have its recorded hash")

    def read(document: Json) -> Bundle:
        recipe = expect(document["recipe"], dict)
        files = _read_files(document.get("files", {}))
        kernels = {
            name: Kernel(
                expect(kernel["file"], str),
                tuple(map(parse_param, codec.expect_list(kernel["params"], str))),
                expect(kernel.get("symbol", ""), str),
            )
            for name, kernel in codec.expect_table(document.get("kernels", {}), dict).items()
        }
        if any(kernel.file not in files for kernel in kernels.values()):
            raise ValueError("a kernel is in a file that the bundle does not hold")
        return Bundle(
            record=record,
            digest=actual,
            key=codec.digest_of(recipe),
            name=names.check_name(expect(document["name"], str)),
            kind=read_kind(recipe["kind"]),
            recipe=recipe,
            target=codec.target_from_json(expect(document.get("target", {}), dict)),
            requires=codec.expect_table(document.get("requires", {}), str),
            inputs=Inputs.from_json(document.get("inputs", {})),
            files=files,
            kernels=kernels,
            libraries=codec.expect_list(document.get("libraries", []), str),
            symbols={
                soname: codec.expect_list(taken, str)
                for soname, taken in codec.expect_table(document.get("symbols", {}), list).items()
            },
            built_with=expect(document.get("built_with", {}), dict),
        )

    return codec.decode(record, RECORD_NAME, read, limits.RECORD_BYTES)


def read_kind(value: object) -> str:
    if (kind := expect(value, str)) not in KINDS:
        raise ValueError(f"unknown kind {kind!r}")
    return kind


def _read_files(value: object) -> dict[str, File]:
    table = codec.expect_table(value, dict)
    if len(table) > limits.BUNDLE_FILES:
        raise ValueError(f"it lists more than the limit of {limits.BUNDLE_FILES:,} files")
    files = {
        names.check_member(path): File(
            names.check_digest(expect(file["sha256"], str)),
            codec.expect_size(file["size"]),
            codec.optional(file, "arch", parse_arch),
        )
        for path, file in table.items()
    }
    codec.expect_size(sum(file.size for file in files.values()))
    return files
