"""Commands do work in proportion to a registry or a cache. Work is counted in lines run."""

import json

import pytest
import zstandard

from kernelpkg.model.codec import canonical, sha256
from kernelpkg.model.index import Blob, Index
from kernelpkg.model.yank import Yank
from kernelpkg.registry import store, trust
from tests.support.bundles import publish, write_module
from tests.support.program import kernelpkg, python

pytestmark = pytest.mark.slow

COUNT_LINES = """
    import sys, threading
    from kernelpkg.cli import cli
    lines = 0
    def count(frame, event, argument):
        global lines
        lines += 1
        return count
    for name in ("list", "mirror", "lock"):
        __import__(f"kernelpkg.cli.{name}")
    threading.settrace(count)
    sys.settrace(count)
    assert not cli(sys.argv[1:], standalone_mode=False)
    print(lines)
"""


def work(*arguments, **options):
    return int(python(COUNT_LINES, *arguments, **options).stdout.split()[-1])


def fill(registry, module, releases):
    """Publish one module's files under each name and version, and yank every other one."""
    first = publish(module, registry)
    model = json.loads(
        zstandard.decompress((registry / store.blob_path(first.record)).read_bytes())
    )
    indexes = {}
    for number, (name, version) in enumerate(releases):
        inputs = {"files": {"./header": sha256(version.encode())}}
        packed = zstandard.compress(record := canonical(model | {"name": name, "inputs": inputs}))
        blob = Blob(sha256(packed), len(packed), len(record))
        (path := registry / store.blob_path(blob)).parent.mkdir(exist_ok=True)
        path.write_bytes(packed)
        sources_id = sha256(canonical([first.key, inputs["files"]]))
        listing = first._replace(
            digest=sha256(record), versions=(version,), record=blob, sources_id=sources_id
        )
        index = indexes.get(name, Index(name, 1)).with_listing(listing)
        indexes[name] = index.with_yank(Yank(version, (), "old")) if number % 2 else index
    for name, index in indexes.items():
        (registry / store.index_path(name)).write_bytes(trust.sign(index, []))
    (registry / store.CATALOG).write_text(json.dumps({"format": 1, "modules": list(indexes)}))


@pytest.mark.parametrize("release", ["data {}", "data{} 1"], ids=["versions", "modules"])
def test_five_times_the_bundles_take_five_times_the_work(tmp_path, release):
    module = write_module(tmp_path / "module")

    def measure(count):
        source, copy = tmp_path / f"source{count}", tmp_path / f"copy{count}"
        releases = [release.format(number).split() for number in range(count)]
        fill(source, module, releases)
        env = {"KERNELPKG_CACHE": tmp_path / f"cache{count}"}
        kernelpkg("download-kernels", *map("==".join, releases[::2]), "--registry", source, env=env)
        mirror = ("mirror", "--registry", source, "--to", copy)
        return work(*mirror), work(*mirror), work("list", "--registry", copy), work("list", env=env)

    for few, many in zip(measure(100), measure(500), strict=True):
        assert many < 5.5 * few
