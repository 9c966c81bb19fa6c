"""Time vLLM from its launch to its first answers: cold, restarted, and in a new pod.

    python -m benchmarks.engine WORK_FOLDER [serve | script]

Needs a GPU, and vLLM in this Python. Goal: a new pod, which downloads from a signed registry, takes
at most 1.05 times the warm restart. A pod here is an empty home and temporary folder. The cold
start and the recording take minutes, so a second run in the same folder reuses them.
"""

import functools
import http.server
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Tokens = list[list[int]]
Launch = Callable[..., subprocess.Popen[bytes]]  # starts Python in a pod, with these arguments
Workload = Callable[[Path, Launch], tuple[float, Tokens]]

RUNS = 3
KERNELPKG = (sys.executable, "-m", "kernelpkg")
QWEN3_0_6B = {  # its shape; the weights are random
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "eos_token_id": 151645,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "FLASHINFER",
    "max_model_len": 4096,
    "max_num_batched_tokens": 16384,  # these two have other defaults in a server and in a script
    "max_num_seqs": 1024,
    "gpu_memory_utilization": 0.3,  # with these two, two engines can share the GPU
    "kv_cache_memory_bytes": 8 << 30,
}
LOOPBACK_ONLY = {
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or else vLLM asks NVIDIA's server for cubins
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def in_pod(home: Path) -> dict[str, str]:
    """Return the environment of a pod with this home."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    own = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "USER": home.name, "LOGNAME": home.name}
    return os.environ | LOOPBACK_ONLY | own


def complete(port: int, **sampling: float) -> Tokens:
    """Return eight tokens for a short prompt and for a long one, which are sent in turn."""
    answers = []
    for length in (5, 300):
        body = {"prompt": [*range(100, 100 + length)], "max_tokens": 8, "return_token_ids": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body | sampling).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=900) as response:
            answers.append(json.load(response)["choices"][0]["token_ids"])
    return answers


def serve(model: Path, launch: Launch) -> tuple[float, Tokens]:
    """Start the server, and return when it had answered and with what. Stop it with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = (f"--{k}" if v is True else f"--{k}={v}" for k, v in OPTIONS.items())
    vllm = "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"
    with launch(*vllm, *(flag.replace("_", "-") for flag in flags)) as process:
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    sys.exit(f"the server exited with {process.returncode}; see its log")
                time.sleep(0.02)
            tokens = complete(port, temperature=0)
            complete(port, top_k=20, top_p=0.9)
            return time.monotonic(), tokens
        finally:
            process.terminate()


def script(model: Path, launch: Launch) -> tuple[float, Tokens]:
    """Run a program that builds an `LLM`, and return when it ended and its tokens."""
    program = Path(__file__).with_name("engine_script.py").resolve()
    with tempfile.NamedTemporaryFile() as tokens:
        if status := launch(program, model, json.dumps(OPTIONS), tokens.name).wait():
            sys.exit(f"the script exited with {status}; see its log")
        return time.monotonic(), json.load(tokens)


def start(workload: Workload, work: Path, home: Path, *wrapper: object) -> dict[str, Any]:
    """Run the workload in a pod, under `wrapper` if there is one, and return what was seen."""
    with (work / f"{home.name}.log").open("a") as log, tempfile.TemporaryFile() as report:

        def launch(*arguments: object) -> subprocess.Popen[bytes]:
            command = list(map(str, [*wrapper, sys.executable, *arguments]))
            output = report if wrapper else log
            return subprocess.Popen(command, env=in_pod(home), cwd=home, stdout=output, stderr=log)

        began = time.monotonic()
        ended, tokens = workload(work / "model", launch)
        report.seek(0)
        result = {"seconds": ended - began, "tokens": tokens}
        result["report"] = json.loads(report.read() or "{}")
    print(home.name, f"{ended - began:.1f} s", result["report"].get("work") or "", flush=True)
    return result


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def prepare(workload: Workload, work: Path) -> None:
    """Run the cold start beside the recording, and publish the recording."""
    (work / "model").mkdir(parents=True, exist_ok=True)
    (work / "model/config.json").write_text(json.dumps(QWEN3_0_6B))
    record = *KERNELPKG, "record", "--json", "-o", work / "recorded", "--"
    with ThreadPoolExecutor() as pool:
        cold = pool.submit(start, workload, work, work / "alone")
        recording = start(workload, work, work / "recorder", *record)
    run = functools.partial(
        subprocess.run, env=in_pod(work / "recorder"), cwd=work, check=True, stdout=subprocess.PIPE
    )
    key = run([*KERNELPKG, "keygen", "key"]).stdout.decode().strip()
    run([*KERNELPKG, "build", "recorded", "--publish", "registry", "--key", "key"])
    results = {"cold": cold.result(), "recording": recording, "key": key}
    (work / "prepared.json").write_text(json.dumps(results))


def main(workload: Workload, work: Path) -> None:
    if not (work / "prepared.json").exists():
        prepare(workload, work)
    prepared = json.loads((work / "prepared.json").read_text())
    os.environ["KERNELPKG_TRUSTED_KEYS"] = prepared["key"]
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=work / "registry")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), files)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run = *KERNELPKG, "run", work / "recorded", "--shipped-tuning", "--json"
    registry = "--registry", f"http://127.0.0.1:{server.server_port}", "--"

    rows = {"cold": [prepared["cold"]], "under record": [prepared["recording"]]}
    rows |= {"warm restart": [], "new pod": []}
    for _ in range(RUNS):
        home = Path(tempfile.mkdtemp(prefix="pod-", dir=work))
        rows["new pod"].append(start(workload, work, home, *run, *registry))
        rows["warm restart"].append(start(workload, work, work / "alone"))

    # vLLM's first restart is slower than its later ones, which would flatter a mean.
    medians = {
        name: statistics.median(s["seconds"] for s in starts) for name, starts in rows.items()
    }
    for name, starts in rows.items():
        each = ", ".join(f"{s['seconds']:.1f}" for s in starts)
        ratio = medians[name] / medians["warm restart"]
        print(f"{name:14}{medians[name]:7.1f} s{ratio:7.2f}   {each}")
    same = all(s["tokens"] == prepared["cold"]["tokens"] for row in rows.values() for s in row)
    warm = all(s["report"]["warm"] for s in rows["new pod"])
    print(f"the same tokens in every start: {same}; every new pod was warm: {warm}")
    sys.exit(not (same and warm))


if __name__ == "__main__":
    main(script if sys.argv[2:] == ["script"] else serve, Path(sys.argv[1]).resolve())
