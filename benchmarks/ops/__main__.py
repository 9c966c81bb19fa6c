"""The built-in ops beside their peers. Needs a GPU.

    python -m benchmarks.ops [topk] [fallback] [sparse] [routing] [moe] [tuning]

`topk` and `sparse` need FlashInfer 0.7, and `routing` 0.6.15 or later.
A pair "a / b" is in graph replay and then eagerly. Times are microseconds per call.
"""

import importlib
import sys

import torch

import kernelpkg

MODULES = {
    "topk": "topk",
    "fallback": "topk",
    "sparse": "sparse_metadata",
    "routing": "moe",
    "moe": "moe",
    "tuning": "topk",
}


def main(parts: list[str]) -> None:
    if not set(parts) <= MODULES.keys():
        raise SystemExit(__doc__)
    for module in [kernelpkg.get(MODULES[part]) for part in parts]:
        module.wait()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in parts:
        with torch.inference_mode():
            importlib.import_module(f"benchmarks.ops.{part}").main()


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODULES))
