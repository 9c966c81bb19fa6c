"""`download-kernels` and `lock` for a CPU that is not this machine's."""

import os

import pytest

from build_farm.publish import Publisher
from kernelpkg.errors import InputError
from kernelpkg.model import codec
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.bundle import File, seal
from kernelpkg.model.host import Target
from kernelpkg.model.platform import parse_cpu, parse_glibc
from kernelpkg.settings import load_settings
from tests.support.program import kernelpkg, report

HERE = os.uname().machine
OTHER = "aarch64" if HERE == "x86_64" else "x86_64"


@pytest.fixture
def digests(tmp_path, registry):
    """Publishes `m==1` several times. Gives the digest of each, by a nickname."""
    (tmp_path / "module.so").write_bytes(b"1")
    files = {"module.so": File(codec.sha256(b"1"), 1)}
    publisher = Publisher(str(registry), load_settings(cache=str(tmp_path / "farm")))

    def publish(arch, **requires):
        bundle = seal("m", {"kind": "library"}, Target(arch, Cuda(13, 0)), files, requires=requires)
        return publisher.publish(tmp_path, bundle, "1").digest

    found = {
        "here": publish(Arch(9, 0), cpu=HERE),
        "here 8.0": publish(Arch(8, 0), cpu=HERE),
        "modest": publish(Arch(9, 0), cpu=OTHER, glibc="2.98", glibcxx="3.4.99"),
        "newest": publish(Arch(9, 0), cpu=OTHER, glibc="2.99"),
        "tuned": publish(Arch(9, 0), cpu=OTHER, glibc="2.17", **{"cpu-flags": "sve2"}),
    }
    publisher.finish()
    return found


def test_another_cpu_gets_its_least_demanding_bundle_and_this_one_never_does(digests, registry):
    download = "download-kernels", "m==1", "--registry", registry
    assert report(*download, "--cpu", OTHER)["modules"][0]["digest"] == digests["modest"]
    assert f"needs cpu {OTHER}" in report("status", "m==1", code=1)["modules"][0]["reason"]
    said = kernelpkg(*download, "--cpu", OTHER, "--arch=8.0", code=1).stderr
    assert f"needs cpu {HERE}, and this host has {OTHER}" in said


def test_a_lock_file_covers_each_gpu_on_each_cpu(digests, registry, tmp_path):
    lock = "lock", "m==1", "--registry", registry, "-o", tmp_path / "lock"
    pinned = {pin["digest"] for pin in report(*lock, "--cpu", OTHER)["bundles"]}
    assert pinned == {digests[name] for name in ("modest", "newest", "tuned")}
    said = kernelpkg(*lock, f"--cpu={HERE},{OTHER}", "--arch=8.0,9.0", code=1).stderr
    assert f"no bundle of m==1 for sm_80 on {OTHER} that" in said


def test_spellings():
    assert set(map(parse_cpu, ("aarch64", " ARM64", "linux/arm64", "sbsa"))) == {"aarch64"}
    assert set(map(parse_cpu, ("x86-64", "linux/amd64"))) == {"x86_64"}
    assert parse_glibc("2_28") == parse_glibc(" 2.28") == "2.28"
    for parse, text in ((parse_cpu, ""), (parse_cpu, "arm"), (parse_glibc, "28")):
        with pytest.raises(InputError, match="is not a"):
            parse(text)
