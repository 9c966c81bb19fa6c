import pytest

from kernelpkg.registry.keys import create_key
from kernelpkg.registry.trust import public_key


@pytest.fixture
def key(tmp_path, monkeypatch):
    """A signing key, which clients trust."""
    path = tmp_path / "release.key"
    monkeypatch.setenv("KERNELPKG_TRUSTED_KEYS", public_key(create_key(path)))
    return path
