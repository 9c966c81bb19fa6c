"""What a push adds to an APP, and what it must not undo."""

import json
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.caches.kit import GEMM, OTHER_GEMM, TOOL, TUNED, new_pod, run, tool
from tests.caches.test_apps import publish, taken, versions
from tests.support.hub import serving_hub
from tests.support.program import eventually, finish, kernelpkg, start
from tests.support.server import serving, stall

pytestmark = pytest.mark.slow

APP = "chat", "--registry", "registry"
PRELUDE = f"""
import os, pathlib, subprocess, sys, time
compile = lambda kernel: subprocess.run([sys.executable, "-c", {TOOL!r}, kernel], check=True)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""


@contextmanager
def server(program, *options):
    """A pod that pushes. Yields a function that returns its next log line with some text."""
    command = "--", sys.executable, "-c", f"{PRELUDE}\n{program}\ntime.sleep(30)\nsys.exit(1)"
    env = new_pod("server") | {"KERNELPKG_SETTLE_TIME": "1"}
    with start("-m", "kernelpkg", "run", *APP, "--push", *options, *command, env=env) as process:
        try:
            yield lambda text: next(line for line in process.stderr if text in line)
        finally:
            process.terminate()


def test_results_that_are_added_to_a_tuners_one_file_are_pushed():
    program = f"""if True:
        import json, os, pathlib, sys
        variable, path = {TUNED!r}.split(":")
        file = pathlib.Path(os.environ[variable], path)
        file.parent.mkdir(parents=True, exist_ok=True)
        results = json.loads(file.read_text())["gemm"] if file.exists() else {{}}
        if sys.argv[1] not in results:
            file.write_text(json.dumps({{"gemm": results | {{sys.argv[1]: os.getpid()}}}}))
    """

    def pod(name, shape, *options):
        command = "--", sys.executable, "-c", program, shape
        return run(*APP, "--push", *options, *command, env=new_pod(name))[0]

    assert pod("one", "8", "--shipped-tuning")["push"]["version"] == "1"
    assert pod("tunes for itself", "8")["push"]["version"] is None
    assert pod("two", "16", "--shipped-tuning")["push"]["version"] == "2"
    assert pod("three", "16", "--shipped-tuning")["warm"]


def test_a_file_that_was_pushed_half_written_is_pushed_again():
    program = f"""if True:
        file = pathlib.Path(os.environ["DG_JIT_CACHE_DIR"], {GEMM.partition(":")[2]!r})
        file.parent.mkdir(parents=True)
        file.write_text("half")
        os.mkfifo("k.c")
        compiler = subprocess.Popen(["gcc", "-c", "k.c"])
        time.sleep(2)
        open("healthy", "w").close()
        wait_for("go")
        file.write_text("half and half")
        open("k.c", "w").close()
    """
    with serving(".") as site, server(program, "--health-url", f"{site.url}/healthy") as line:
        assert line("pushed chat") == "pushed chat==1\n"
        Path("go").touch()
        assert line("pushed chat") == "pushed chat==2\n"
    assert taken(*APP, env=new_pod("next")) == "half and half"


def test_a_pod_does_not_push_again_what_was_yanked():
    with server(f"compile({GEMM!r}); wait_for('go'); compile({OTHER_GEMM!r})") as line:
        assert line("pushed chat") == "pushed chat==1\n"
        kernelpkg("yank", "chat==1", "--registry", "registry", "--reason", "it hangs")
        Path("go").touch()
        assert "it hangs" in line("push")
    assert versions() == ["1"]


def test_a_push_never_takes_a_signature_away():
    release = kernelpkg("keygen", "release.key").stdout.strip()
    kernelpkg("keygen", "push.key")
    publish("released", "--key", "release.key")
    trust = {"KERNELPKG_TRUSTED_KEYS": release}
    push = *APP, "--push", "--key", "push.key"
    result, _ = run(*push, *tool(OTHER_GEMM), env=new_pod("pusher") | trust)
    assert taken(*APP, env=new_pod("reader") | trust) == "released"
    assert release in result["push"]["error"]


def test_a_push_does_not_sign_an_index_that_was_rolled_back(tmp_path):
    kernelpkg("keygen", "key")
    registry = "--registry", "hf://org/kernels", "--key", "key"
    with serving_hub(tmp_path) as hub:
        pod = hub.environment | new_pod("pod")
        run("chat", *registry, "--push", *tool(GEMM), env=pod)
        before = dict(hub.repos["org/kernels"]["main"])
        kernelpkg("yank", "chat==1", *registry, "--reason", "it hangs", env=hub.environment)
        run("chat", *registry, "--push", "--", "true", env=pod)
        hub.repos["org/kernels"]["main"] = dict(before)
        result, _ = run("chat", *registry, "--push", *tool(OTHER_GEMM), env=pod)
        assert hub.repos["org/kernels"]["main"] == before
    assert "older than one already seen" in result["push"]["error"]


def test_a_mirror_learns_of_a_yank():
    mirror = "mirror", *APP, "--to", "copy"
    assert [publish("good"), publish("bad")] == ["1", "2"]
    kernelpkg(*mirror)
    kernelpkg("yank", "chat==2", "--registry", "registry", "--reason", "it hangs")
    kernelpkg(*mirror)
    assert taken("chat", "--registry", "copy", env=new_pod("pod")) == "good"


def test_a_signal_ends_the_last_push():
    kernelpkg("keygen", "key")
    Path("hub").mkdir()
    with serving_hub(Path("hub")) as hub:
        push = "run", "chat", "--registry", "hf://org/kernels", "--push", "--key", "key", "--json"
        program = f"{PRELUDE}\ncompile({GEMM!r}); open('compiled', 'w'); wait_for('go')"
        env = hub.environment | {"KERNELPKG_TIMEOUT": "600"}
        pod = start("-m", "kernelpkg", *push, "--", sys.executable, "-c", program, env=env)
        eventually(Path("compiled").exists)
        hub.inject(stall, times=1000)
        asked = len(hub.requests)
        Path("go").touch()
        eventually(lambda: len(hub.requests) > asked)
        pod.send_signal(signal.SIGTERM)
        assert "stopped" in json.loads(finish(pod, timeout=20).stdout)["push"]["error"]


def test_a_version_that_is_in_the_index_is_reported_as_pushed():
    publish("a")
    Path("files").mkdir()
    Path("files/a").touch()
    kernelpkg("pack", "files", "--name", "table", "--version", "1", "--publish", "registry")
    Path("registry/index/table.json").write_text("{")
    result, _ = run(*APP, "--push", *tool(OTHER_GEMM), env=new_pod("pod"))
    assert versions() == ["1", "2"] and result["push"] == {"version": "2", "error": None}


def test_a_pod_does_not_push_again_what_it_took_from_a_version_that_was_yanked():
    publish('{"hangs": 1}', files=[TUNED])
    program = f"""if True:
        open("healthy", "w").close()
        wait_for("go")
        variable, path = {TUNED!r}.split(":")
        pathlib.Path(os.environ[variable], path).write_text('{{"hangs": 1, "new": 2}}')
    """
    with serving(".") as site:
        options = "--shipped-tuning", "--health-url", f"{site.url}/healthy"
        with server(program, *options) as line:
            line("settled")
            kernelpkg("yank", "chat==1", "--registry", "registry", "--reason", "it hangs")
            Path("go").touch()
            assert "it hangs" in line("push")
    assert versions() == ["1"]
    result, _ = run(*APP, "--push", *tool(GEMM), env=new_pod("started later"))
    assert result["push"]["version"] == "2"


def test_the_versions_that_a_push_builds_on_do_not_fill_the_cache():
    with server(f"wait_for('go'); compile({OTHER_GEMM!r})") as line:
        line("settled")
        publish("meanwhile")
        Path("go").touch()
        assert line("pushed chat") == "pushed chat==2\n"
    assert not list(Path("server/cache").rglob("kernel.cubin"))
    assert taken(*APP, env=new_pod("next")) == "meanwhile"
