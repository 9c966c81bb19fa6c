import uuid

import pytest

from kernelpkg.registry.keys import create_key
from kernelpkg.registry.trust import public_key
from tests.support import s3
from tests.support.hub import serving_hub


@pytest.fixture
def key(tmp_path, monkeypatch):
    """A signing key, which clients trust."""
    path = tmp_path / "release.key"
    monkeypatch.setenv("KERNELPKG_TRUSTED_KEYS", public_key(create_key(path)))
    return path


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with serving_hub(tmp_path_factory.mktemp("hub")) as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture(scope="module")
def s3_environment(tmp_path_factory):
    with s3.serving_s3(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{uuid.uuid4()}/nested"
