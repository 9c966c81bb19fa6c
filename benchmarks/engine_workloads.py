"""What benchmarks/engine.py times. A workload returns when it had its tokens, and the tokens.

A server then goes on for `linger` seconds, in which kernelpkg can push.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

Tokens = list[list[int]]
Launch = Callable[..., subprocess.Popen[bytes]]  # starts Python in a pod, with these arguments
Workload = Callable[[Path, Launch, float], tuple[float, Tokens]]

PROMPTS = [[*range(100, 100 + length)] for length in (5, 300)]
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
VLLM = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "FLASHINFER",
    "max_model_len": 4096,
    "max_num_batched_tokens": 16384,  # these two have other defaults in a server and in a script
    "max_num_seqs": 1024,
    "gpu_memory_utilization": 0.3,  # with these two, two engines can share the GPU
    "kv_cache_memory_bytes": 8 << 30,
}
SGLANG = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "flashinfer",
    "context_length": 4096,
    "mem_fraction_static": 0.3,
    "max_total_tokens": 65536,
    "watchdog_timeout": 900,  # a cold compile outlasts the default
    "skip_server_warmup": True,  # its request would share a batch with the first of these
}
LOOPBACK_ONLY = {
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or else vLLM asks NVIDIA's server for cubins
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def vllm_server(model: Path, launch: Launch, linger: float) -> tuple[float, Tokens]:
    def complete(port: int, prompt: list[int], sampling: dict[str, float]) -> Any:
        body = {"prompt": prompt, "max_tokens": 8, "return_token_ids": True, **sampling}
        return _post(port, "v1/completions", body)["choices"][0]["token_ids"]

    return _serve(launch, ["vllm.entrypoints.cli.main", "serve", model], VLLM, complete, linger)


def sglang_server(model: Path, launch: Launch, linger: float) -> tuple[float, Tokens]:
    def complete(port: int, prompt: list[int], sampling: dict[str, float]) -> Any:
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 8, **sampling}}
        return _post(port, "generate", body)["output_ids"]

    return _serve(
        launch, ["sglang.launch_server", f"--model-path={model}"], SGLANG, complete, linger
    )


def vllm_script(model: Path, launch: Launch, _linger: float) -> tuple[float, Tokens]:
    """Run a program that builds an `LLM`, to its end."""
    program = Path(__file__).with_name("engine_script.py").resolve()
    with tempfile.NamedTemporaryFile() as tokens:
        if status := launch(program, model, json.dumps(VLLM), tokens.name).wait():
            sys.exit(f"the script exited with {status}; see its log")
        return time.monotonic(), json.load(tokens)


def _serve(
    launch: Launch,
    module: list[Any],
    options: dict[str, Any],
    complete: Callable[..., Any],
    linger: float,
) -> tuple[float, Tokens]:
    """Start a server, ask for greedy and then for sampled tokens, and stop it with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    dashed = {name.replace("_", "-"): value for name, value in options.items()}
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in dashed.items()]
    with launch("-m", *module, "--host=127.0.0.1", f"--port={port}", *flags) as process:
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    sys.exit(f"the server exited with {process.returncode}; see its log")
                time.sleep(0.02)
            tokens = [complete(port, prompt, {"temperature": 0}) for prompt in PROMPTS]
            for prompt in PROMPTS:
                complete(port, prompt, {"top_k": 20, "top_p": 0.9})
            ended = time.monotonic()
            time.sleep(linger)
            return ended, tokens
        finally:
            process.terminate()


def _post(port: int, path: str, body: dict[str, Any]) -> Any:
    url, headers = f"http://127.0.0.1:{port}/{path}", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=900) as response:
        return json.load(response)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


WORKLOADS = {"serve": vllm_server, "script": vllm_script, "sglang": sglang_server}
