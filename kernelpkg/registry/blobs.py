"""Pack a bundle's files into blobs, and unpack them.

A blob is one zstd frame of files laid end to end; `bundle.json` has their names and sizes. Kernels
with similar names are nearly alike, so this compresses several times better than file by file.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import zstandard

from kernelpkg.errors import FormatError
from kernelpkg.files import unique_name
from kernelpkg.model import limits
from kernelpkg.model.bundle import RECORD_NAME, Bundle, File, Parts
from kernelpkg.model.index import Blob, Listing
from kernelpkg.registry.store import CHUNK
from kernelpkg.sources.hashing import hash_file
from kernelpkg.threads import in_parallel

_WINDOW_LOG = 25  # what unpacking one blob costs in memory
_BLOB_BYTES = 1 << _WINDOW_LOG
_LEVEL = 15

Run = Sequence[tuple[str, File]]


def pack(
    staged: Path, bundle: Bundle, version: str, output: Path
) -> tuple[Listing, dict[Blob, Path]]:
    """Compress the files in `staged` into `output`. Return the bundle's listing and its blobs."""
    (output / RECORD_NAME).write_bytes(bundle.record)
    runs = [run for part in sorted(bundle.parts, key=str) for run in _split(bundle, part)]
    jobs = [(output, [(RECORD_NAME, File(bundle.digest, len(bundle.record)))])]
    packed = in_parallel(
        lambda job: _compress(*job, output),
        [*jobs, *((staged, run) for run in runs)],
        min(8, len(os.sched_getaffinity(0))),
    )
    record, *blobs = (blob for blob, _ in packed)
    listing = Listing(
        digest=bundle.digest,
        versions=(version,),
        key=bundle.key,
        sources_id=bundle.sources_id,
        kind=bundle.kind,
        target=bundle.target,
        requires=bundle.requires,
        record=record,
        blobs=tuple(blobs),
    )
    return listing, dict(packed)


def runs_of(listing: Listing, bundle: Bundle, parts: Parts) -> list[tuple[Blob, Run]]:
    """Return the blobs that hold these parts, each with its files."""
    found: list[tuple[Blob, Run]] = []
    for part in sorted(parts, key=str):
        files, done = list(bundle.files_in([part]).items()), 0
        for blob in (blob for blob in listing.blobs if blob.arch == part):
            run = files[done : done + blob.files]
            done += blob.files
            if sum(file.size for _, file in run) != blob.unpacked:
                raise FormatError("a blob's files do not have the size that the index declares")
            found.append((blob, run))
        if done != len(files):
            raise FormatError("the index's blobs do not hold the bundle's files")
    return found


def unpack(archive: BinaryIO, run: Run, folder: Path) -> None:
    """Write exactly the files of `run`, at exactly their sizes, and check each one's hash."""
    with _frame(archive) as frame:
        made = None
        for name, file in run:
            path = f"{folder}/{name}"
            if (parent := os.path.dirname(path)) != made:
                os.makedirs(made := parent, exist_ok=True)
            with open(path, "xb") as output:
                if not _copy(frame, output.write, file):
                    raise FormatError(f"{name} does not have its recorded hash")


def unpack_record(archive: BinaryIO, blob: Blob) -> bytes:
    with _frame(archive) as frame:
        return frame.read(min(blob.unpacked, limits.RECORD_BYTES + 1))


def _copy(source: BinaryIO, write: Callable[[bytes], object], file: File) -> bool:
    """Copy `file.size` bytes, and return True if they have the file's recorded hash."""
    digest, left = hashlib.sha256(), file.size
    while left and (chunk := source.read(min(left, CHUNK))):
        digest.update(chunk)
        write(chunk)
        left -= len(chunk)
    return digest.hexdigest() == file.sha256


@contextmanager
def _frame(archive: BinaryIO) -> Iterator[BinaryIO]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)
    try:
        with decompressor.stream_reader(archive, closefd=False) as frame:
            yield frame
            if frame.read(1):
                raise FormatError("a blob unpacks to more than the index declares")
    except zstandard.ZstdError as error:
        raise FormatError(f"a blob cannot be unpacked: {error}") from None


def _split(bundle: Bundle, part: object) -> Iterator[Run]:
    run: list[tuple[str, File]] = []
    size = 0
    for name, file in sorted(bundle.files.items()):
        if file.arch == part:
            if run and size + file.size > _BLOB_BYTES:
                yield run
                run, size = [], 0
            run.append((name, file))
            size += file.size
    if run:
        yield run


def _compress(folder: Path, run: Run, output: Path) -> tuple[Blob, Path]:
    size = sum(file.size for _, file in run)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, source_size=size, window_log=_WINDOW_LOG, enable_ldm=size > limits.MIB
    )
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj(size)
    path = output / unique_name()
    with path.open("wb") as archive:
        for name, file in run:
            with (folder / name).open("rb") as source:
                if not _copy(source, lambda chunk: archive.write(compressor.compress(chunk)), file):
                    raise FormatError(f"{folder / name} changed while it was packed", "try again")
        archive.write(compressor.flush())
    return Blob(hash_file(str(path)), path.stat().st_size, size, len(run), run[0][1].arch), path
