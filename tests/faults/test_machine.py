import os
import stat

import pytest

from tests.support.bundles import entries
from tests.support.mounts import KERNELPKG, with_own_mounts
from tests.support.program import kernelpkg, python, report

GET = "import kernelpkg; m = kernelpkg.get('data==1.0'); m.wait(60); print(m.path)"


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """Where the temporary cache goes."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp" / f"kernelpkg-{os.geteuid()}"


def test_a_read_only_cache_hits_and_needs_no_other(listing, server, cache, temp):
    kernelpkg("download-kernels", "data==1.0")
    script = f"""
        mount -o bind,ro {cache} {cache}
        {KERNELPKG} status data==1.0
        {KERNELPKG} prewarm data==1.0
    """
    assert with_own_mounts(script).stderr == ""
    assert not list(temp.parent.iterdir())


def test_with_no_writable_cache_a_miss_uses_a_private_one_and_says_so(listing, server, temp):
    env = {"KERNELPKG_CACHE": None, "HOME": "/proc/nobody", "XDG_CACHE_HOME": None}
    first = python(GET, env=env)
    assert f"anything new goes to the temporary cache {temp}" in first.stderr
    assert first.stdout.startswith(str(temp))
    assert stat.S_IMODE(temp.stat().st_mode) == 0o700

    second = python(GET, env=env | {"KERNELPKG_ON_MISS": "error"})
    assert (second.stdout, second.stderr) == (first.stdout, "")

    temp.chmod(0o777)  # now anyone could have put a bundle there
    assert "is not private" in kernelpkg("download-kernels", "data==1.0", env=env, code=1).stderr


def test_a_user_with_no_home_and_no_passwd_entry(listing, server, temp):
    script = f"unshare --user --map-user=54321 {KERNELPKG} download-kernels data==1.0"
    env = dict.fromkeys(("KERNELPKG_CACHE", "KERNELPKG_CONFIG", "HOME", "XDG_CACHE_HOME"))
    assert "this user has no home folder" in with_own_mounts(script, env).stderr
    assert entries(next(temp.with_name("kernelpkg-54321").iterdir()))


def test_what_is_written_under_a_strict_umask_is_readable_by_all(scale, registry, cache):
    kernelpkg("build", scale, "--publish", registry, umask=0o077)
    kernelpkg("download-kernels", scale, "--registry", registry, umask=0o077)
    kernelpkg("prewarm", scale, "--arch", "8.9", umask=0o077)
    tops = (registry, cache / "bundles", cache / "labels", cache / "seen")
    for path in (cache, *tops, *(path for top in tops for path in top.rglob("*"))):
        wanted = 0o005 if path.is_dir() else 0o004
        assert path.stat().st_mode & wanted == wanted, path


def test_broken_packages_stop_no_command_that_does_not_need_them(scale, registry, tmp_path):
    for name in ("torch", "flashinfer", "tvm_ffi", "boto3", "ray", "huggingface_hub"):
        (tmp_path / "broken" / name).mkdir(parents=True)
        (tmp_path / "broken" / name / "__init__.py").write_text("raise OSError('undefined symbol')")
    env = {"PYTHONPATH": tmp_path / "broken"}
    kernelpkg("--help", env=env)
    kernelpkg("build", scale, "--publish", registry, env=env)
    assert report("prewarm", scale, "--registry", registry, env=env)["ok"]
    assert report("doctor", env=env)["ok"]
    python("import kernelpkg, sys; assert kernelpkg.get(sys.argv[1]).ready", scale, env=env)
