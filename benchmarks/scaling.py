"""How cost grows: with the size of a registry, and with inputs of ten times the usual size.

python -m benchmarks.scaling
"""

import os
import shutil
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import kernelpkg, workspace
from kernelpkg.model import codec
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.bundle import File, parse_bundle, seal
from kernelpkg.model.host import Target
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin, format_lock, parse_lock
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.model.user_toml import parse_toml
from kernelpkg.registry.trust import open_envelope, sign
from tests.support.bundles import publish, write_module
from tests.support.server import serving

PER_MODULE = 20


def show(what: str, count: int, seconds: float, megabytes: float) -> None:
    print(f"{what:<20}{count:>7}: {seconds * 1e3:7.1f} ms {megabytes:7.1f} MB")


def index_of(name: str, listing: Listing, count: int) -> bytes:
    digests = (codec.digest_of([name, number]) for number in range(count))
    return sign(Index(name, 1, tuple(listing._replace(digest=d) for d in digests)), [])


def registry_size(work: Path, listing: Listing) -> None:
    """The other modules' indexes are real; their blobs are never asked for, and are left out."""
    with serving(work / "registry") as server:
        for bundles in (100, 100_000):
            for name in map("m{}".format, range(bundles // PER_MODULE)):
                (server.root / "index" / f"{name}.json").write_bytes(
                    index_of(name, listing, PER_MODULE)
                )
            times = []
            for _ in range(7):
                shutil.rmtree(work / "cache", ignore_errors=True)
                server.requests.clear()
                times.append(
                    kernelpkg("download-kernels", "data==1.0", "--registry", server.url).seconds
                )
            print(
                f"{bundles:>7} bundles: {min(times) * 1e3:.0f} ms, {len(server.requests)} requests"
            )


def parsers(listing: Listing) -> None:
    def manifest(count: int) -> bytes:
        kernels = "".join(f'[kernels.k{n}]\nparams = ["x: ptr", "n: i32"]\n' for n in range(count))
        return f'name = "m"\nversion = "1"\nsources = ["m.cu"]\n{kernels}'.encode()

    def record(count: int) -> bytes:
        files = {f"{n:0>150}.cubin": File(codec.digest_of(n), n) for n in range(count)}
        return seal("m", {"kind": "files"}, Target(), files).record

    def lock(count: int) -> bytes:
        target = Target(Arch(9, 0), Cuda(13, 0))
        return format_lock(Pin(f"m{n}", "1", target, *[listing.key] * 2) for n in range(count))

    cases: list[tuple[str, int, Callable[[int], bytes], Callable[[bytes], object]]] = [
        ("manifest, kernels", 200, manifest, lambda data: parse_manifest(parse_toml(data))),
        (
            "index, bundles",
            1000,
            lambda n: index_of("m", listing, n),
            lambda d: open_envelope(d, "m"),
        ),
        ("record, files", 16_000, record, parse_bundle),
        ("lock file, bundles", 2000, lock, parse_lock),
    ]
    for what, usual, make, parse in cases:
        for count in (usual, 10 * usual):
            data, times = make(count), []
            for _ in range(5):
                began = time.process_time()
                parse(data)
                times.append(time.process_time() - began)
            tracemalloc.start()
            parse(data)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            show(what, count, min(times), peak / 1e6)


def downloads(work: Path) -> None:
    for count in (2000, 20_000):
        files = {f"{n % 50}/{n}": os.urandom(10_000) for n in range(count)}
        publish(write_module(work / str(count), f"n{count}", files=files), work / "registry")
        cost = kernelpkg("download-kernels", f"n{count}==1.0", "--registry", work / "registry")
        show("download, files", count, cost.seconds, cost.megabytes)


def main() -> None:
    with workspace() as work:
        os.environ["KERNELPKG_ALLOW_UNSIGNED"] = "1"
        listing = publish(write_module(work / "data"), work / "registry")
        registry_size(work, listing)
        parsers(listing)
        downloads(work)


if __name__ == "__main__":
    main()
