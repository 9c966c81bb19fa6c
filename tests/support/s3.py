"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.program import eventually

BUCKET = "kernels"
PUBLIC_BUCKET = "public"
SECRET = "dummy-secret"
_SERVICES = ("master", "volume", "filer", "s3")


def pointing_at(endpoint):
    """The variables that point an AWS client at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextmanager
def serving_s3(folder):
    """Gives the variables that point an AWS client at it, and at nothing else."""
    boto3 = pytest.importorskip("boto3")
    if (weed := shutil.which("weed")) is None:
        pytest.skip("needs SeaweedFS's weed on PATH")
    flags = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": "dummy", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.raftHashicorp"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    with (folder / "log").open("wb") as log:
        one_volume = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # a second takes 15 s
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=one_volume)
    try:
        eventually(lambda: server.poll() is not None or listens(ports["-s3.port"]))
        assert server.poll() is None, (folder / "log").read_text()
        client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id="dummy",
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
        )
        for bucket in (BUCKET, PUBLIC_BUCKET):
            client.create_bucket(Bucket=bucket)
        yield pointing_at(endpoint)
    finally:
        server.kill()
        server.wait()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [held.getsockname()[1] for held in sockets]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
