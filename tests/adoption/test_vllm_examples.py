"""The vLLM Deployment and image: their own kernelpkg commands, around a stand-in for `vllm`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.program import REPO, environment, kernelpkg, start
from tests.support.s3 import BUCKET, serving_s3

pytestmark = pytest.mark.slow

VLLM = f"""#!{sys.executable}
import http.server, os, pathlib, sys
info = pathlib.Path(os.environ["VLLM_CACHE_ROOT"], "modelinfos/a.json")
if not info.exists():
    info.parent.mkdir(parents=True, exist_ok=True)
    info.write_text("{{}}")
if port := sys.argv[-1].partition("--port=")[2]:
    open("health", "w").close()
    http.server.test(http.server.SimpleHTTPRequestHandler, port=int(port), bind="127.0.0.1")
"""


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("vllm").write_text(VLLM)
    Path("vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KERNELPKG_GPU", "NVIDIA H200")


def test_the_deployment(tmp_path, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    text = (REPO / "examples/kubernetes/vllm.yaml").read_text().replace("8000", port)
    text = re.sub(r"/(etc|var)/kernels", ".", text).replace("example-kernels", BUCKET)
    (container,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
    kernelpkg("keygen", "push.key")
    with serving_s3(tmp_path_factory.mktemp("s3")) as s3:
        for name, awaited in (("first", "pushed chat==1"), ("second", "answers): warm")):
            env = s3 | {"HOME": tmp_path / name, "KERNELPKG_CACHE": tmp_path / name / "cache"}
            with start("-m", *container["command"], *container["args"], env=env) as pod:
                try:
                    lines = (line for line in pod.stderr if re.search("push|\\): warm", line))
                    assert awaited in next(lines)
                finally:
                    pod.terminate()
    assert "kernelpkg_start_warm 1\n" in Path("start.prom").read_text()


def test_the_image(registry, server, tmp_path):
    key = kernelpkg("keygen", "key").stdout.strip()
    kernelpkg("record", "--name", "chat", "--publish", registry, "--key", "key", "--", "vllm")
    text = (REPO / "examples/docker/vllm.Dockerfile").read_text()
    text = text.replace("https://kernels.example.com", server.url).replace("/opt", str(tmp_path))
    steps = dict(line.split(" ", 1) for line in text.splitlines() if line[:1].isupper())
    bare = {"KERNELPKG_REGISTRY": None, "KERNELPKG_CACHE": tmp_path / "empty", "PUBLIC_KEY": key}
    subprocess.run(steps["RUN"], shell=True, env=environment(bare), check=True)
    env = bare | dict([steps["ENV"].split("=")])
    started = kernelpkg(*json.loads(steps["ENTRYPOINT"])[1:], "MODEL", env=env)
    assert started.stderr.startswith("warm")
