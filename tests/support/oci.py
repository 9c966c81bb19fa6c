"""A real OCI registry, Debian's docker-registry, on loopback."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.program import eventually
from tests.support.s3 import free_ports, listens


@contextmanager
def serving_oci(folder, auth=None):
    """Gives its host and port. `auth` is that section of its configuration."""
    if (program := shutil.which("docker-registry")) is None:
        pytest.skip("needs docker-registry on PATH")
    (port,) = free_ports(1)
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen([program, "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        eventually(lambda: server.poll() is not None or listens(port))
        assert server.poll() is None, (folder / "log").read_text()
        yield f"127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()
