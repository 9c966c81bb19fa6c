"""Releases of other packages, installed side by side."""

import os
import shutil
import subprocess
import sys

from filelock import FileLock

from tests.support.program import REPO

# What vLLM imports on its way to a compile.
_VLLM_NEEDS = """transformers pydantic msgspec psutil cachetools cloudpickle pyzmq blake3 cbor2
    depyf py-cpuinfo aiohttp openai openai-harmony pillow pybase64 fastapi prometheus-client uvloop
    llguidance"""
_ENVIRONMENT = dict(os.environ)  # pip's settings are in the real home, which tests replace


def installed(name, *pip_arguments):
    """A folder to put on PYTHONPATH. It is filled once, and kept in the checkout."""
    folder = REPO / ".tools" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = f"{folder}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", draft]
            subprocess.run([*pip, *pip_arguments], env=_ENVIRONMENT, check=True)
            os.rename(draft, folder)
    return folder


def install_vllm(version):
    """The folders to put on PYTHONPATH for a real vLLM that is started in the working folder."""
    os.makedirs("torchcodec", exist_ok=True)  # vLLM 0.35 prints a traceback without it
    release = installed(f"vllm/{version}", "--no-deps", f"vllm=={version}", "xgrammar")
    return release, installed("vllm/needs", *_VLLM_NEEDS.split())
