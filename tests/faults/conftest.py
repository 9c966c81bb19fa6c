import pytest

from tests.support.bundles import noise, publish, write_module


@pytest.fixture
def listing(registry, tmp_path, monkeypatch):
    """data==1.0, published."""
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    return publish(write_module(tmp_path / "data", files={"a": noise(200_000)}), registry)
