"""What every command shares: verbosity, suggestions, errors, tables, and hints that work."""

import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.bundles import entries, flip_bit, publish, write_module
from tests.support.program import environment, kernelpkg


@pytest.fixture
def data(tmp_path, registry):
    """The folder of data==1.0, which is published."""
    publish(folder := write_module(tmp_path / "my data"), registry)
    return folder


def follow_hint(output):
    """Run the one command that `output` recommends, exactly as it is printed."""
    (command,) = set(re.findall(r"`kernelpkg ([^`]*)`", output))
    return kernelpkg(*shlex.split(command))


@pytest.mark.parametrize("words", ["-q download-kernels", "download-kernels --quiet"])
def test_quiet_leaves_only_the_result(words, data, registry):
    result = kernelpkg(*words.split(), data, "--registry", registry)
    assert (result.stderr, "ready" in result.stdout) == ("", True)


@pytest.mark.parametrize("words", ["--verbose download-kernels", "download-kernels -v"])
def test_verbose_shows_requests_and_verdicts(words, data, registry, server):
    publish(data, registry, arch="12.0")
    url = server.url.replace("://", "://user:hunter2@")
    env = {"KERNELPKG_ALLOW_UNSIGNED": "1"}
    said = kernelpkg(*words.split(), data, "--registry", url, env=env).stderr
    assert f"reading {server.url}/index/data.json" in said
    assert ": taken" in said and "sm_120 does not run on a 9.0 GPU" in said
    assert "hunter2" not in said


def test_verbosity_after_the_dashes_belongs_to_the_command():
    assert kernelpkg("run", "-q", "--", "printf", "%s ", "-v", "-q").stdout == "-v -q "


def test_near_misses_get_a_suggestion(data, registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELPKG_REGISTRY", str(registry))
    assert "did you mean 'prewarm'?" in kernelpkg("prewram", code=2).stderr
    kernelpkg("lock", data, "-o", "lock")
    for words, meant in {
        "status top_k": "topk",
        "status dta --lock lock": "data",
        "status dta==1.0 --lock lock": "data",
        "status data==1.1 --lock lock": "data==1.0",
        "download-kernels dta==1.0": "data",
        "download-kernels data==1.1": "data==1.0",
        "lock dta==1.0 -o other": "data",
        "yank dta==1.0 --registry registry --reason slow": "data",
    }.items():
        assert f"did you mean {meant!r}?" in kernelpkg(*words.split(), code=1).stderr, words


def test_a_download_that_succeeds_does_not_read_the_catalog(data, registry):
    assert "catalog" not in kernelpkg("-v", "prewarm", "data==1.0", "--registry", registry).stderr


def test_a_misspelt_setting_gets_a_suggestion(tmp_path):
    env = {"KERNELPKG_REGISTY": "r", "KERNELPKG_SERVICE_HOST": "set by Kubernetes"}
    assert kernelpkg("list", env=env).stderr == (
        "warning: KERNELPKG_REGISTY is not a setting; did you mean KERNELPKG_REGISTRY?\n"
    )
    (config := tmp_path / "kernelpkg.toml").write_text("ofline = true")
    result = kernelpkg("list", env={"KERNELPKG_CONFIG": config}, code=1)
    assert "did you mean 'offline'?" in result.stderr


def test_an_error_is_printed_once(data, registry, cache, tmp_path):
    def count(text, *words):
        result = kernelpkg(*words, code=1)
        return (result.stdout + result.stderr).count(text)

    nowhere = ("--registry", tmp_path / "nowhere")
    assert count("no such folder", "doctor", *nowhere) == 1
    modules = ("a==1", "b==1", "--arch", "8.0,9.0")
    assert count("no such folder", "download-kernels", *modules, *nowhere) == 1
    kernelpkg("download-kernels", data, "--registry", registry)
    flip_bit(entries(cache)[0] / "a.bin")
    assert count("does not have its recorded hash", "verify") == 1


def on_a_terminal(columns, *words):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kernelpkg", *map(str, words)]
    subprocess.run(command, env=environment({"COLUMNS": columns}), stdout=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb") as terminal:
        return terminal.read1().decode().splitlines()


@pytest.mark.parametrize("columns", [60, 120])
def test_a_table_fits_the_terminal_and_keeps_names_whole(columns, registry, tmp_path):
    name = "team/a-module-with-a-rather-long-name_and_more"
    publish(write_module(tmp_path / "data", name), registry)
    kernelpkg("yank", f"{name}==1.0", "--registry", registry, "--reason", "far too slow " * 9)
    lines = on_a_terminal(columns, "list", "--registry", registry)
    assert max(map(len, lines)) <= columns
    assert name in " ".join(lines).split()
    assert " ".join(lines).split().count("slow") == 9
    assert ("version" in lines[0]) == (columns == 120)


@pytest.mark.parametrize("command", ["status", "download-kernels", "explain"])
def test_the_hint_for_a_miss_gets_that_module(command, tmp_path):
    asked = (write_module(tmp_path / "my data"), "--arch", "8.0", "--cuda", "12.8")
    result = kernelpkg(command, *asked, code=0 if command == "explain" else 1)
    assert "sm_80" in follow_hint(result.stdout + result.stderr).stdout
    kernelpkg("status", *asked)


def test_a_hint_keeps_the_lock_file(data, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPKG_REGISTRY", str(registry))
    kernelpkg("lock", data, "-o", lock := tmp_path / "lock")
    hint = kernelpkg("status", "--lock", lock, code=1).stderr
    assert f"data==1.0 --lock={lock}" in hint
    follow_hint(hint)
    kernelpkg("status", "--lock", lock)


def test_a_hint_keeps_the_registry_but_not_its_password(data, server, tmp_path):
    url = server.url.replace("://", "://user:hunter2@")
    other = write_module(tmp_path / "other", "other")
    env = {"KERNELPKG_REGISTRY": None}
    hint = kernelpkg("download-kernels", other, "--registry", url, env=env, code=1).stderr
    assert f"--registry={server.url}" in hint and "hunter2" not in hint
    follow_hint(hint)


def test_the_hint_of_lock_publishes_the_module(data, registry, tmp_path):
    other = write_module(tmp_path / "other", "other")
    lock = ("lock", other, "--registry", registry, "--arch", "9.0", "-o", tmp_path / "lock")
    follow_hint(kernelpkg(*lock, code=1).stderr)
    kernelpkg(*lock)


def test_the_hint_of_verify_removes_the_damage(data, cache):
    kernelpkg("prewarm", data)
    flip_bit(entries(cache)[0] / "a.bin")
    follow_hint(kernelpkg("verify", code=1).stderr)
    assert entries(cache) == []
