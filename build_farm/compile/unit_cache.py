"""Keep what one build can reuse from another. All of it is optional: gc may delete it any time.

units/UNIT.scans/ID    the inputs that a unit once read, and the key of the resulting code
units/KEY.code         compiled code, by the hash of its preprocessed text and its commands
failures/CELL          a compile error, and the inputs that cause it
logs/NAME.log          all that the compilers of a cell printed
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from build_farm.compile.signatures import Compiled
from build_farm.compile.unit import Code, Scan
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import write_in
from kernelpkg.errors import BuildError, FormatError
from kernelpkg.files import list_folder, read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.identity import Inputs
from kernelpkg.model.names import check_digest
from kernelpkg.sources.local import Sources

T = TypeVar("T")

_SCANS_KEPT = 8  # for each unit: one for each recent version of its headers


class UnitCache:
    def __init__(self, cache: Cache) -> None:
        self._top = cache.writable

    def scan(self, unit: str, view: Sources) -> Scan | None:
        """Return a saved scan of this unit whose inputs match the files in `view`."""

        def read(document: Json) -> Scan:
            key = check_digest(expect(document["key"], str))
            cpu = codec.expect_list(document["cpu"], str)
            return Scan(Inputs.from_json(document["inputs"]), key, bool(document["python"]), cpu)

        for path in self._scans(unit):
            if (scan := _load(path, read)) and not view.differences(scan.inputs):
                return scan
        return None

    def save_scan(self, unit: str, scan: Scan) -> None:
        inputs = scan.inputs.to_json()
        document: Json = {"key": scan.key, "inputs": inputs, "python": scan.reads_python}
        document["cpu"] = scan.cpu_flags
        _save(self._top, f"units/{unit}.scans/{codec.digest_of(inputs)[:32]}", document)
        for path in self._scans(unit)[_SCANS_KEPT:]:
            with suppress(OSError):
                path.unlink()

    def code(self, key: str, view: Sources) -> Code | None:
        """Return the code saved under `key`, if its own inputs match the files in `view`."""

        def read(document: Json) -> Code:
            rows = codec.expect_table(document["kernels"], dict)
            kernels = {symbol: Compiled.from_json(row) for symbol, row in rows.items()}
            return Code(image, kernels, Inputs.from_json(document["inputs"]))

        try:
            header, _, image = (self._top / "units" / f"{key}.code").read_bytes().partition(b"\n")
        except OSError:
            return None
        code = _decode(header, read, image)
        return None if code is None or view.differences(code.inputs) else code

    def save_code(self, key: str, code: Code) -> None:
        kernels = {symbol: kernel._asdict() for symbol, kernel in code.kernels.items()}
        document = {"kernels": kernels, "inputs": code.inputs.to_json()}
        _save(self._top, f"units/{key}.code", document, code.image)

    def failure(self, cell: str, sources: Sources, toolchain: Toolchain) -> BuildError | None:
        """Return the saved error of this cell, if building it would fail the same way again."""

        def read(document: Json) -> BuildError | None:
            if sources.differences(Inputs.from_json(document["inputs"])):
                return None
            if document["missing"] and toolchain.find_header(expect(document["missing"], str)):
                return None
            return BuildError(expect(document["message"], str), expect(document["hint"], str))

        return _load(self._top / "failures" / cell, read)

    def save_failure(self, cell: str, error: BuildError, inputs: Inputs, missing: str) -> None:
        document = {"message": error.message, "hint": error.hint, "missing": missing}
        _save(self._top, f"failures/{cell}", document | {"inputs": inputs.to_json()})

    def forget_failure(self, cell: str) -> None:
        with suppress(OSError):
            (self._top / "failures" / cell).unlink()

    def save_log(self, name: str, text: str) -> Path | None:
        path = self._top / "logs" / f"{name}.log"
        try:
            write_in(self._top, path, text.encode(errors="replace"))
        except OSError:
            return None
        return path

    def _scans(self, unit: str) -> list[Path]:
        """Return the files of a unit's saved scans, newest first."""
        folder = self._top / "units" / f"{unit}.scans"
        paths = [folder / name for name in list_folder(folder) if not name.startswith(".")]
        try:
            return sorted(paths, key=os.path.getmtime, reverse=True)
        except OSError:
            return paths


def _save(layer: Path, name: str, document: Json, payload: bytes = b"") -> None:
    """Write a record with a checksum, so that damage gives a miss and never a wrong binary."""
    line = codec.encode(document)
    with suppress(OSError):
        write_in(layer, layer / name, b"%s %s\n%s" % (_checksum(line, payload), line, payload))


def _load(path: Path, read: Callable[[Json], T]) -> T | None:
    try:
        return _decode(read_bounded(path, limits.RECORD_BYTES).removesuffix(b"\n"), read)
    except OSError:
        return None


def _decode(header: bytes, read: Callable[[Json], T], payload: bytes = b"") -> T | None:
    stored, _, line = header.partition(b" ")
    try:
        return codec.decode(line, "a record", read) if stored == _checksum(line, payload) else None
    except FormatError:
        return None


def _checksum(line: bytes, payload: bytes) -> bytes:
    return codec.sha256(line + codec.sha256(payload).encode()).encode()
