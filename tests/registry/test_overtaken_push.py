"""A push that loses a round to another pod."""

from kernelpkg.capture.child import Ending
from kernelpkg.capture.record import Recording
from kernelpkg.fleet.publish import AppPublisher
from kernelpkg.registry import blobs
from kernelpkg.settings import load_settings
from tests.registry.test_prune import Site, before_first
from tests.support.bundles import write_module


def test_it_leaves_nothing_in_the_registry(registry, key, tmp_path, monkeypatch):
    def push(name):
        manifest = write_module(tmp_path / name / name, name) / "module.toml"
        recording = Recording(Ending(0, False), tmp_path / name, [manifest], {}, [])
        publisher = AppPublisher("chat", site.url, [key], [], load_settings(), is_whole=False)
        return publisher.publish(recording)

    site = Site(registry, key, tmp_path)
    before_first("pack", lambda: push("quick"), monkeypatch, blobs)
    version, bundle, _ = push("late")
    assert version == "2" and {name.partition("+")[0] for name in bundle.files} == {"quick", "late"}
    assert site.files() == site.check()
