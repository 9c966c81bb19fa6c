"""A manifest's `registry` and `public_key` vouch for that module alone."""

import shutil
from typing import NamedTuple

import pytest

from kernelpkg.errors import InputError
from kernelpkg.sources.local import load_sources
from tests.support.bundles import entries, publish, write_module
from tests.support.program import edit, kernelpkg, python, report
from tests.support.server import ALWAYS, login_page, serving

WAIT = "import kernelpkg, sys; (m := kernelpkg.get(sys.argv[1])).wait(); print(m.path)"
SOME_KEY = "ed25519:" + "A" * 43


class Library(NamedTuple):
    module: object
    twin: object  # the same name and sources, with no registry
    server: object
    key: object
    public_key: str


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    files = [tmp_path_factory.mktemp("keys") / "key" for _ in range(2)]
    return [(file, report("keygen", file)["public_key"]) for file in files]


@pytest.fixture
def library(tmp_path, keys):
    key, public = keys[0]
    with serving(tmp_path / "theirs") as server:
        extra = f'registry = "{server.url}"\npublic_key = "{public}"\n'
        publish(module := write_module(tmp_path / "data", extra=extra), server.root, keys=[key])
        yield Library(module, write_module(tmp_path / "twin"), server, key, public)


def first(*arguments, **options):
    return report(*arguments, **options)["modules"][0]


def test_the_worker_downloads_from_it_for_that_module_alone(library, cache, tmp_path, keys):
    path = python(WAIT, library.module).stdout.strip()
    assert library.server.count("blobs/") and list(map(str, entries(cache))) == [path]
    assert first("status", shutil.copytree(library.module, tmp_path / "moved"))["path"] == path

    impostor = shutil.copytree(library.module, tmp_path / "impostor")
    edit(impostor / "module.toml", library.public_key, keys[1][1])
    others = report("status", library.twin, impostor, "data==1.0", code=1)["modules"]
    assert [module["state"] for module in others] == ["missing"] * 3
    refusal = kernelpkg("download-kernels", library.twin, "--registry", library.server.url, code=1)
    assert "no key is trusted" in refusal.stderr

    assert report("list")["bundles"][0]["versions"] == ["1.0"]
    kernelpkg("gc", "--max-size", "0")
    assert entries(cache) == []


def test_its_yanks_and_serials_stay_with_it(library, registry, tmp_path):
    old = shutil.copytree(library.server.root, tmp_path / "old")
    where = ("--registry", library.server.root, "--key", library.key)
    kernelpkg("yank", "data==1.0", *where, "--reason", "hangs")
    publish(library.twin, registry)
    both = report("prewarm", library.module, code=1)["modules"]
    both += report("status", library.module, code=1)["modules"]
    assert "hangs" in both[0]["reason"] and both[1]["state"] == "missing"

    shutil.copytree(old, library.server.root, dirs_exist_ok=True)
    assert "older than" in kernelpkg("download-kernels", library.module, code=1).stderr
    operators = {"KERNELPKG_REGISTRY": library.server.url, "KERNELPKG_ALLOW_UNSIGNED": 1}
    assert first("download-kernels", library.twin, env=operators)["origin"] == "registry"
    assert "hangs" in first("status", library.module, code=1)["reason"]


def test_only_its_own_key_will_do(library, keys):
    lenient = {"KERNELPKG_ALLOW_UNSIGNED": 1, "KERNELPKG_TRUSTED_KEYS": keys[1][1]}
    for signers, fault in (([], "is unsigned"), ([keys[1][0]], "not the manifest's public_key")):
        shutil.rmtree(library.server.root)
        publish(library.module, library.server.root, keys=signers)
        assert fault in kernelpkg("download-kernels", library.module, env=lenient, code=1).stderr


def test_the_operators_settings_win(library, registry, tmp_path):
    assert first("prewarm", library.module, env={"KERNELPKG_OFFLINE": 1})["origin"] == "build"
    fresh = {"KERNELPKG_CACHE": tmp_path / "fresh"}
    script = "import kernelpkg, sys\ntry: kernelpkg.get(sys.argv[1])\nexcept Exception: print(1)"
    assert python(script, library.module, env=fresh | {"KERNELPKG_ON_MISS": "error"}).stdout
    publish(library.twin, registry, arch="9.0")
    kernelpkg("lock", library.twin, "--registry", registry, "-o", lock := tmp_path / "lock")
    kernelpkg("download-kernels", library.module, "--registry", registry)
    assert library.server.requests == []
    refusal = kernelpkg("prewarm", library.module, "--lock", lock, env=fresh, code=1)
    assert "is not in the lock file" in refusal.stderr


@pytest.mark.slow
def test_a_module_that_it_lacks_or_cannot_send_is_built(library, scale):
    own = f'registry = "{library.server.url}"\npublic_key = "{library.public_key}"\nsources ='
    edit(scale / "module.toml", "sources =", own)
    assert first("prewarm", scale)["origin"] == "build" and library.server.count("scale")
    library.server.inject(login_page, times=ALWAYS)
    path = python(WAIT, scale, env={"KERNELPKG_ARCH": "8.0"}).stdout.strip()
    assert first("status", scale, "--arch", "8.0")["path"] == path


def test_a_lock_file_finds_the_installed_manifest(library, tmp_path):
    package = tmp_path / "site" / "mylib"
    shutil.copytree(library.module, package / "data")
    (package / "__init__.py").touch()
    lock = tmp_path / "lock"
    kernelpkg("lock", package / "data", "-o", lock, env={"PYTHONPATH": package.parent})
    assert '"${mylib}/data/module.toml"' in lock.read_text()
    moved = {"PYTHONPATH": package.parent.rename(tmp_path / "moved")}
    assert first("download-kernels", "--lock", lock, env=moved)["origin"] == "registry"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('registry = "https://a.example"', "needs a public_key"),
        (f'public_key = "{SOME_KEY}"', "needs a registry"),
        ('registry = "r"\npublic_key = "-----BEGIN SECRET"', "is not a public key"),
        ('registry = "ftp://a.example"', "unknown kind"),
        ('registry = "./a, ./b"', "several"),
    ],
)
def test_a_mistake_is_named(tmp_path, extra, message):
    with pytest.raises(InputError, match=message) as caught:
        load_sources(write_module(tmp_path, extra=extra) / "module.toml")
    assert "SECRET" not in str(caught.value)


@pytest.mark.slow
def test_lock_sees_its_yank_of_a_vendored_bundle_behind_another_registry(library, registry):
    kernelpkg("build", library.module, "--vendor")
    publish(write_module(registry.parent / "old", version="0.9", files={"old": b"x"}), registry)
    where = ("--registry", library.server.root, "--key", library.key)
    kernelpkg("yank", "data==1.0", *where, "--reason", "hangs")
    lock = ("lock", library.module, "--registry", registry, "-o", registry.parent / "lock")
    assert "hangs" in kernelpkg(*lock, code=1).stderr
