import json
import shutil
import stat

import pytest

from kernelpkg.errors import RegistryError
from tests.support.bundles import entries, publish, write_module
from tests.support.program import edit, kernelpkg, report
from tests.support.server import serving


@pytest.fixture
def module(tmp_path):
    return write_module(tmp_path / "data")


def refusal(cache, command="download-kernels", **env):
    before = entries(cache)
    stderr = kernelpkg(command, "data==1.0", env=env, code=1).stderr
    assert entries(cache) == before
    return stderr


def test_an_unsigned_remote_needs_consent_or_a_lock(module, registry, server, key, cache, tmp_path):
    publish(module, registry)
    assert "is unsigned" in refusal(cache)
    assert "is unsigned" in refusal(cache, KERNELPKG_TRUSTED_KEYS=None)

    kernelpkg("lock", module, "--registry", registry, "-o", tmp_path / "lock")
    kernelpkg("download-kernels", "--lock", tmp_path / "lock")
    assert not (cache / "labels").exists()  # nothing vouched for what that index calls 1.0
    shutil.rmtree(cache)
    kernelpkg("download-kernels", "data==1.0", env={"KERNELPKG_ALLOW_UNSIGNED": "1"})


def test_keys_rotate(module, registry, server, key, cache, tmp_path):
    new = kernelpkg("keygen", tmp_path / "new.key").stdout.strip()
    assert stat.S_IMODE((tmp_path / "new.key").stat().st_mode) == 0o600
    assert "never overwritten" in kernelpkg("keygen", tmp_path / "new.key", code=1).stderr

    publish(module, registry, keys=[key])
    assert "not a trusted key" in refusal(cache, KERNELPKG_TRUSTED_KEYS=new)
    assert "no key is trusted" in refusal(cache, KERNELPKG_TRUSTED_KEYS=None)

    kernelpkg("build", module, "--publish", registry, "--key", key, "--key", tmp_path / "new.key")
    kernelpkg("download-kernels", "data==1.0")
    kernelpkg("download-kernels", "data==1.0", env={"KERNELPKG_TRUSTED_KEYS": new})


def test_an_altered_index_is_refused_and_never_signed_again(module, registry, server, key, cache):
    publish(module, registry, keys=[key])
    edit(registry / "index" / "data.json", '"serial":1', '"serial":7')
    assert "was altered" in refusal(cache)
    assert "was altered" in refusal(cache, KERNELPKG_ALLOW_UNSIGNED="1")
    with pytest.raises(RegistryError, match="was altered"):
        publish(module, registry, "9.0", keys=[key])


def test_another_modules_index_is_refused(registry, server, key, cache, tmp_path):
    publish(write_module(tmp_path / "other", "other"), registry, keys=[key])
    shutil.copy(registry / "index" / "other.json", registry / "index" / "data.json")
    assert "it is the index of other" in refusal(cache)


def test_an_older_index_is_refused_even_on_a_hit(module, registry, server, key, cache, tmp_path):
    publish(module, registry, keys=[key])
    old = (registry / "index" / "data.json").read_bytes()
    publish(write_module(tmp_path / "next", version="2.0"), registry, keys=[key])
    kernelpkg("download-kernels", "data==1.0")

    (registry / "index" / "data.json").write_bytes(old)
    assert "older than one already seen" in refusal(cache)
    assert "older than one already seen" in refusal(cache, "prewarm")


def test_a_signed_registry_is_not_left_unsigned(module, registry, key):
    publish(module, registry, keys=[key])
    with pytest.raises(RegistryError, match="pass --key"):
        publish(module, registry, "9.0")


def test_a_lock_file_cannot_be_served_another_bundle(module, registry, server, cache, tmp_path):
    good = publish(module, registry)
    kernelpkg("lock", module, "--registry", registry, "-o", tmp_path / "lock")
    publish(write_module(tmp_path / "bad", version="6", files={"x": b"bad"}), registry)
    document = json.loads((registry / "index" / "data.json").read_text())
    document["index"]["bundles"] = [document["index"]["bundles"][1] | {"digest": good.digest}]
    (registry / "index" / "data.json").write_text(json.dumps(document))
    assert "recorded hash" in refusal(cache, KERNELPKG_LOCK=tmp_path / "lock")


def test_a_mirror_keeps_the_signatures(module, registry, key, tmp_path):
    for version in ("1.0", "2.0"):
        publish(write_module(module, version=version), registry, keys=[key])
        kernelpkg("mirror", "--registry", registry, "--to", tmp_path / "copy")
        with serving(tmp_path / "copy") as copy:
            got = report("download-kernels", f"data=={version}", "--registry", copy.url)
        assert got["modules"][0]["state"] == "ready"


def test_a_private_key_given_as_trusted_is_not_echoed(registry, key):
    secret = key.read_text().splitlines()[1]
    env = {"KERNELPKG_TRUSTED_KEYS": secret}
    stderr = kernelpkg("list", "--registry", registry, env=env, code=1).stderr
    assert "is not a public key" in stderr
    assert secret not in stderr


def test_dropping_a_signer_is_never_silent(module, registry, key, tmp_path):
    publish(module, registry, keys=[key])
    kernelpkg("keygen", tmp_path / "other.key")
    env = {"KERNELPKG_TRUSTED_KEYS": None}
    result = kernelpkg(
        "build", module, "--publish", registry, "--key", tmp_path / "other.key", env=env
    )
    assert "is no longer signed by ed25519:" in result.stderr


def test_a_mirror_signs_only_the_labels_that_the_lock_has(module, registry, server, key, tmp_path):
    publish(module, registry)
    kernelpkg("lock", module, "--registry", registry, "-o", tmp_path / "lock")
    edit(registry / "index" / "data.json", '["1.0"]', '["1.0","2.0"]')
    copy = ("--to", tmp_path / "copy", "--lock", tmp_path / "lock", "--key", key)
    kernelpkg("mirror", "--registry", server.url, *copy)
    assert report("list", "--registry", tmp_path / "copy")["bundles"][0]["versions"] == ["1.0"]


def test_a_failed_build_does_not_hide_the_refusal(scale, registry, server):
    kernelpkg("build", scale, "--publish", registry)
    edit(scale / "scale.cu", "kFactor *", "kTypo *")
    stderr = kernelpkg("prewarm", scale, code=1).stderr
    assert "kTypo" in stderr
    assert "nor was it downloaded" in stderr
    assert "hint: publish it with --key" in stderr
