"""A real corpus of cubins: the registry's size and a download, beside the wheel and pip.

    pip download --no-deps flashinfer-cubin==0.6.13
    python -m benchmarks.corpus flashinfer_cubin-0.6.13-py3-none-any.whl [REGISTRY]

A REGISTRY folder is kept, which saves packing it again.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from benchmarks.common import Cost, kernelpkg, python, workspace
from tests.support.server import serving

ROUNDS = 3


def show(what: str, cost: Cost, more: str = "") -> None:
    figures = f"{cost.seconds:6.1f} s, {cost.cpu_seconds:6.1f} CPU-s, {cost.megabytes:4.0f} MB"
    print(f"{what:<22}{figures}  {more}")


def main(wheel: Path, kept: Path | None = None) -> None:
    with workspace() as work:
        registry = kept or work / "registry"
        if not registry.exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(work / "wheel")
            folder = work / "wheel" / "flashinfer_cubin" / "cubins"
            show(
                "pack", kernelpkg("pack", folder, "--name=c", "--version=1", "--publish", registry)
            )
        size = sum(path.stat().st_size for path in registry.rglob("*") if path.is_file())
        print(f"registry {size / 1e6:.1f} MB: {size / wheel.stat().st_size:.2f} of the wheel")

        def fresh() -> Path:
            shutil.rmtree(work / "target", ignore_errors=True)
            os.sync()
            return work / "target"

        pip = ("-m", "pip", "install", "--no-deps", "--no-index", "--quiet", wheel, "--target")
        peer = min(python(*pip, fresh()) for _ in range(ROUNDS))
        show("pip install", peer)
        with serving(registry) as server:
            download = ("download-kernels", "c==1", "--json", "--registry", server.url, "--arch")
            for archs in ("10.0,10.3", "10.0", "9.0"):
                server.requests.clear()
                cost = min(
                    kernelpkg(
                        *download,
                        archs,
                        env={"KERNELPKG_CACHE": fresh(), "KERNELPKG_ALLOW_UNSIGNED": 1},
                    )
                    for _ in range(ROUNDS)
                )
                fetched = sum(row["download_bytes"] for row in json.loads(cost.output)["modules"])
                cubins = sum(1 for _ in (work / "target").rglob("*.cubin"))
                show(
                    f"download {archs}",
                    cost,
                    f"{peer.seconds / cost.seconds:.1f} x pip, {cubins} cubins, "
                    f"{fetched / 1e6:.1f} MB in {len(server.requests) // ROUNDS} requests",
                )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
