"""Manifests and settings as people type them."""

import os
import re

import pytest

from kernelpkg.errors import InputError
from kernelpkg.host.probe import visible_indices
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.settings import default_cache, load_settings
from kernelpkg.sources.local import load_sources
from tests.support.program import edit


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("-DOFFSET=0", "-DOFFSET=0 --threads=4").encode(),
        lambda text: f"```toml\n{text}```\n".replace(" = ", "\u00a0=\u00a0").encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace('["sm_80", "sm_90"]', '"8.0 9.0"').encode(),
        lambda text: text.replace('["sm_80", "sm_90"]', "[8.0, 90]").encode(),
        lambda text: text.replace('["scale.cu"]', '"./scale.cu"').encode(),
        lambda text: text.replace('["include"]', '"include/"').encode(),
        lambda text: (
            text.replace('include_dirs = ["include"]', "")
            .replace('0"]\narchs', '0", "-I include"]\narchs')
            .encode()
        ),
        lambda text: text.replace('["-DOFFSET=0"]', '" -DOFFSET=0  --threads 4"').encode(),
        lambda text: text.replace(
            '["x: ptr", "y: ptr", "n: i32"]', '"x:ptr, y : PTR,n:i32"'
        ).encode(),
    ],
)
def test_a_manifest_as_typed_means_the_same(scale, retype):
    path = scale / "module.toml"
    clean = load_sources(path)
    typed = retype(path.read_text())
    assert typed != path.read_bytes()
    path.write_bytes(typed)
    assert load_sources(path) == clean


def test_numbers_keep_their_digits(scale):
    edit(scale / "module.toml", 'version = "1.0.0"', "version = 1.10\ncuda = 12.8")
    manifest = load_sources(scale / "module.toml").manifest
    assert (manifest.version, manifest.cuda) == ("1.10", (Cuda(12, 8),))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("include_dirs", "include_dir", "unknown key 'include_dir'.*did you mean 'include_dirs'"),
        ("params", "parms", r"in \[kernels.scale\].*did you mean 'params'"),
        ("n: i32", "n: int32", "the type of n cannot be 'int32'.*did you mean 'i32'"),
        ('"1.0.0"', "1.0.0", "line 2.*put text in quotes"),
        ('"scale"', "\u201cscale\u201d", "curly quotes"),
        ('"scale"', '"../scale"', "is not a module name"),
        ('name = "scale"', "", "missing key 'name'"),
        ("scale.cu", "scael.cu", "does not exist.*did you mean 'scale.cu'"),
        ("sm_80", "ampere", "unknown GPU arch 'ampere'"),
        ('i32"]', 'i32"]\ncuda = 13', "cuda is inside.*move it above"),
        ("flags =", "link_flags =", 'has no link_flags.*kind = "library"'),
        ("-DOFFSET=0", "-Xcompiler=-I/opt/x", "hides a search folder"),
        ("-DOFFSET=0", "-Xcompiler=@more.txt", "reads flags from a file"),
        ("-DOFFSET=0", "--options-file=more.txt", "reads flags from a file"),
        ('["include"]', '["${no_such_package}/x"]', "no_such_package, which is not installed"),
    ],
)
def test_a_fault_is_named_with_its_file_and_its_remedy(scale, old, new, expected):
    edit(scale / "module.toml", old, new)
    with pytest.raises(InputError, match=f"(?s)^{re.escape(str(scale))}/module.toml: .*{expected}"):
        load_sources(scale / "module.toml")


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    config = tmp_path / "kernelpkg.toml"
    text = 'arch = "9.0 8.0"\ncuda = 12.8\noffline = "yes"\non_miss = "Wait"\nregistry = "here"\n'
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    environ = {"KERNELPKG_CONFIG": str(config), "KERNELPKG_CUDA": "cu129", "KERNELPKG_ARCH": ""}

    settings = load_settings(environ)
    assert settings.arch == (Arch(9, 0), Arch(8, 0))
    assert (settings.cuda, settings.offline, settings.on_miss) == (Cuda(12, 9), True, "wait")
    assert settings.registry == (str(tmp_path / "here"),)
    assert load_settings(environ, cuda="13").cuda == Cuda(13, 0)
    assert load_settings(settings.to_environment()) == settings


def test_settings_are_never_taken_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "kernelpkg.toml").write_text("allow_unsigned = true")
    (tmp_path / "config" / "kernelpkg").mkdir(parents=True)
    (tmp_path / "config" / "kernelpkg" / "kernelpkg.toml").write_text("offline = true")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    settings = load_settings({})
    assert (settings.allow_unsigned, settings.offline) == (False, True)


def test_the_standard_folders_follow_xdg_which_ignores_relative_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", "near")
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"near::{tmp_path}/site:/other")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_cache() == tmp_path / ".cache/kernelpkg"
    for written, read in (("near", None), ("site", "site"), (".config", ".config")):
        (tmp_path / written / "kernelpkg").mkdir(parents=True)
        (tmp_path / written / "kernelpkg/kernelpkg.toml").write_text(f'gpu = "{written}"')
        assert load_settings({}).gpu == read


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("KERNELPKG_ON_MISS", "eror", "did you mean 'error'"),
        ("KERNELPKG_OFFLINE", "maybe", "use one of"),
        ("KERNELPKG_ARCH", "hopper", "unknown GPU arch"),
        ("KERNELPKG_TIMEOUT", "-1", "number of seconds"),
        ("KERNELPKG_TOKENS", "s3cret", "HOST=TOKEN"),
    ],
)
def test_a_bad_setting_is_named(variable, value, expected):
    with pytest.raises(InputError, match=f"(?s){variable}.*{expected}") as raised:
        load_settings({"KERNELPKG_CONFIG": os.devnull, variable: value})
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2,0", [2, 0]),
        ("1,-1,0", [1]),
        ("GPU-c,7,0", [2]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(selection, expected):
    assert visible_indices(["GPU-aa", "GPU-bb", "GPU-cc"], selection) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://u:a,b,c@h/x", ["https://u:a%2Cb%2Cc@h/x"]),
        ("https://u:a,.b,,c@h/x,/mnt/r", ["https://u:a%2C.b%2C%2Cc@h/x", "/mnt/r"]),
        ("https://h:8080,/mnt/a@b", ["https://h:8080", "/mnt/a@b"]),
        ("https://h,https://u:p@i", ["https://h", "https://u:p@i"]),
        ("https://h/x?a=1,2,3,hf://o/r@v", ["https://h/x?a=1,2,3", "hf://o/r@v"]),
    ],
)
def test_a_comma_within_a_url_does_not_start_a_registry(text, expected):
    settings = load_settings({"KERNELPKG_CONFIG": os.devnull, "KERNELPKG_REGISTRY": text})
    assert list(settings.registry) == expected
    assert load_settings(settings.to_environment()) == settings
