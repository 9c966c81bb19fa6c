"""Time to FlashInfer's first top-k result: by its own cold build, and served by kernelpkg.

    python benchmarks/flashinfer_start.py [--registry FOLDER] [--peer-seconds S]

Every run is a new process, whose clock starts after its imports and its CUDA context. With no GPU,
the clock stops when the module has loaded. Each of the two builds takes a quarter of an hour.
A registry that is given must have topk and moe_routing, signed by one of KERNELPKG_TRUSTED_KEYS.
"""

import argparse
import contextlib
import functools
import gc
import hashlib
import http.server
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Figures = dict[str, float]


@contextlib.contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    figures |= {
        f"{name} wall": time.perf_counter() - wall,
        f"{name} CPU": time.process_time() - cpu,
    }


def first_result() -> Figures:
    import flashinfer
    import torch

    logits = torch.randn(8, 152_064, device="cuda") if torch.cuda.is_available() else None
    expected = None if logits is None else torch.topk(logits, 50).values.cpu()
    start = time.perf_counter()
    if logits is None:
        flashinfer.topk.get_topk_module()
    else:
        assert torch.equal(flashinfer.top_k(logits, 50, sorted=True)[0].cpu(), expected)
    figures = {"seconds": time.perf_counter() - start}
    if logits is not None:
        call = functools.partial(flashinfer.top_k, logits[:1, :1024].contiguous(), 8)
        figures["call"] = min(timeit.repeat(call, torch.cuda.synchronize, number=200)) / 200
    return figures


def warm_hit() -> Figures:
    """From FlashInfer's spec to a verified entry, beside a bare SHA-256 of the same files."""
    import flashinfer

    from kernelpkg.adapters.flashinfer.hook import ADAPTER
    from kernelpkg.jit.serve import Request

    opened: list[str] = []
    spec = flashinfer.jit.topk.gen_topk_module()
    gc.collect()
    figures: Figures = {}
    with timed(figures, "hit"):
        request = Request(ADAPTER, spec)
        (entry,) = request.cached()

    headers = {request.sources.locate(ref) for ref in entry.bundle.inputs.files}
    buffer = memoryview(bytearray(1 << 18))
    with timed(figures, "bare"):
        for path in (*headers, *(entry.path / name for name in entry.bundle.files)):
            with open(path, "rb", buffering=0) as file:
                digest = hashlib.sha256()
                while size := file.readinto(buffer):
                    digest.update(buffer[:size])
    figures["files"] = len(headers)

    sys.addaudithook(lambda event, args: opened.append(args[0]) if event == "open" else None)
    request = Request(ADAPTER, flashinfer.jit.dsv3_optimizations.gen_dsv3_fused_routing_module())
    (entry,) = request.cached()
    shared = headers & {request.sources.locate(ref) for ref in entry.bundle.inputs.files}
    return figures | {"shared": len(shared), "hashed again": len(shared.intersection(opened))}


def by_name() -> Figures:
    """FlashInfer with no hook, loading the same library as if a jit-cache wheel held it."""
    from flashinfer.jit import env

    import kernelpkg

    module = kernelpkg.get(f"flashinfer/topk=={sys.modules['flashinfer'].__version__}")
    module.load()
    env.FLASHINFER_AOT_DIR = env.FLASHINFER_WORKSPACE_DIR / "aot"
    (env.FLASHINFER_AOT_DIR / "topk").mkdir(parents=True)
    (env.FLASHINFER_AOT_DIR / "topk" / "topk.so").symlink_to(module.path / "module.so")
    return first_result()


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_arguments: Any) -> None:
        pass


@contextlib.contextmanager
def on_loopback(folder: Path) -> Iterator[str]:
    handler = functools.partial(Quiet, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def python(scratch: Path, *arguments: object, **variables: object) -> str:
    """Each process has an empty FlashInfer workspace."""
    workspace = tempfile.mkdtemp(dir=scratch)
    offline = {"FLASHINFER_NO_DOWNLOAD": 1, "FLASHINFER_CUBINS_REPOSITORY": workspace}
    variables = {"FLASHINFER_WORKSPACE_BASE": workspace, "KERNELPKG_FLASHINFER": 0} | variables
    return subprocess.check_output(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (offline | variables).items()},
        text=True,
    )


def measure(scratch: Path, step: str, **variables: object) -> Figures:
    figures: Figures = json.loads(python(scratch, __file__, "--step", step, **variables))
    return figures


def compare(scratch: Path, registry: Path | None, peer: float | None, runs: int) -> None:
    from kernelpkg.host import probe
    from kernelpkg.runtime.journal import hook_environment

    gpus = probe.visible_gpus()
    arch = gpus[0].arch if gpus else "9.0"
    if not gpus:
        os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
        os.environ["KERNELPKG_ARCH"] = "9.0"
    kernelpkg = functools.partial(python, scratch, "-m", "kernelpkg")
    modules = ("flashinfer/topk", "flashinfer/moe_routing", "--arch", arch)
    if registry is None:
        registry = scratch / "registry"
        os.environ["KERNELPKG_TRUSTED_KEYS"] = kernelpkg("keygen", scratch / "key").strip()
        signed = ("--publish", registry, "--key", scratch / "key")
        kernelpkg("build", *modules, *signed, KERNELPKG_CACHE=scratch / "farm")
    peer = peer or measure(scratch, "first_result")["seconds"]

    with on_loopback(registry) as url:
        hook = hook_environment() | {"KERNELPKG_REGISTRY": url}
        cold = [
            measure(scratch, "first_result", KERNELPKG_CACHE=scratch / f"cache{run}", **hook)
            for run in range(runs)
        ]
        filled = {"KERNELPKG_CACHE": scratch / "cache0"}
        kernelpkg("download-kernels", *modules, **hook, **filled)
    warm = [measure(scratch, "first_result", **hook, **filled) for _ in range(runs)]
    hits = [measure(scratch, "warm_hit", **hook, **filled) for _ in range(runs)]

    def median(results: list[Figures], name: str) -> float:
        return statistics.median(figures[name] for figures in results)

    print(f"{gpus[0].name if gpus else 'no GPU: until loaded'}; medians of {runs} runs")
    print(f"FlashInfer's own cold build  {peer:8.1f} s")
    for label, results in (("empty cache, loopback", cold), ("warm cache", warm)):
        seconds = median(results, "seconds")
        print(f"{label:28} {seconds:8.3f} s   {peer / seconds:.0f} times shorter")
    print(f"a warm hit, against bare hashing of {hits[0]['files']} files and the library")
    for clock in ("wall", "CPU"):
        hit, bare = (median(hits, f"{name} {clock}") * 1e3 for name in ("hit", "bare"))
        print(f"  {clock:4} {hit:.1f} ms against {bare:.1f} ms: {hit / bare:.2f} times")
    print(f"routing shares {hits[0]['shared']} of them; hashed again: {hits[0]['hashed again']}")
    if gpus:
        plain = [measure(scratch, "by_name", **filled) for _ in range(runs)]
        calls = (median(results, "call") * 1e6 for results in (warm, plain))
        print("per call: {:.1f} us served, {:.1f} us with no hook".format(*calls))


def main() -> None:
    steps = {step.__name__: step for step in (first_result, warm_hit, by_name)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--registry", type=Path, help="built before: skip kernelpkg's build")
    parser.add_argument("--peer-seconds", type=float, help="as measured before: skip the peer's")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--step", choices=steps, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        print(json.dumps(steps[options.step]()))
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), options.registry, options.peer_seconds, options.runs)


if __name__ == "__main__":
    main()
