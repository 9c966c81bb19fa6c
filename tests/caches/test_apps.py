"""An APP: one name for the recordings of a deployment, which its pods add to."""

import json
import sys
from pathlib import Path

import pytest

from tests.caches.kit import GEMM, OTHER_GEMM, install, new_pod, run, tool
from tests.support.hub import serving_hub
from tests.support.program import finish, kernelpkg, report, start
from tests.support.server import serving

REGISTRY = "--registry", "registry"
H100 = {"KERNELPKG_GPU": "NVIDIA H100"}
B200 = {"KERNELPKG_GPU": "NVIDIA B200", "KERNELPKG_ARCH": "10.0"}


def publish(content, *options, env=None, files=(GEMM,)):
    flags = "--name", "chat", "--publish", "registry", *options
    result = kernelpkg(
        "record", *flags, "--json", *tool(*files), env={"CONTENT": content} | (env or {})
    )
    return json.loads(result.stdout)["version"]


def taken(*arguments, env):
    """The content of the kernel that a pod is given."""
    return kernelpkg("run", *arguments, *tool(GEMM), env=env).stdout.strip()


def versions(registry="registry"):
    bundles = json.loads(Path(registry, "index/chat.json").read_text())["index"]["bundles"]
    return [version for bundle in bundles for version in bundle["versions"]]


def test_a_pod_takes_the_newest_version_that_fits_it():
    assert [publish("old"), publish("new"), publish("other", env=H100)] == ["1", "2", "3"]
    Path("chat").mkdir()  # a program's package may have the APP's name
    assert taken("chat", *REGISTRY, "--require-warm", env=new_pod("pod")) == "new"

    explained = kernelpkg("explain", "chat", *REGISTRY).stdout
    assert "rejected: version 2 is newer" in explained
    assert "rejected: needs gpu NVIDIA H100, and this host has NVIDIA H200" in explained

    kernelpkg("yank", "chat==2", *REGISTRY, "--reason", "it hangs")
    assert taken("chat", *REGISTRY, env=new_pod("later")) == "old"


def test_the_first_pod_warms_the_next_and_a_failed_one_pushes_nothing():
    push = "chat", *REGISTRY, "--push"
    failing = "--", "sh", "-c", "mkdir -p $DG_JIT_CACHE_DIR/cache/a; date > $_/x; exit 3"
    assert run(*push, *failing, code=3)[0]["push"] == {"version": None, "error": None}
    assert not Path("registry").exists()

    first, _ = run(*push, *tool(GEMM), env=new_pod("one") | {"CONTENT": "first"})
    assert not first["warm"] and first["push"]["version"] == "1"
    second, printed = run(*push, *tool(GEMM, OTHER_GEMM), env=new_pod("two") | {"CONTENT": "more"})
    assert "first\nmore\n" in printed and second["push"]["version"] == "2"
    third, printed = run(*push, *tool(GEMM, OTHER_GEMM), env=new_pod("three"))
    assert "first\nmore\n" in printed and third["warm"] and versions() == ["1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("are_alike", [True, False])
def test_twenty_pods_that_push_at_once_lose_nothing(are_alike):
    kernels = [GEMM if are_alike else GEMM.replace("gemm.1", f"gemm.{n}") for n in range(20)]
    key = kernelpkg("keygen", "key").stdout.strip()
    push = "-m", "kernelpkg", "run", "chat", *REGISTRY, "--push", "--key", "key"
    pods = [
        start(*push, *tool(kernel), env=new_pod(f"pod{n}") | {"CONTENT": f"{n:02}"})
        for n, kernel in enumerate(kernels)
    ]
    assert not any("cannot push" in finish(pod).stderr for pod in pods)
    assert versions() == [str(n) for n in range(1, 2 if are_alike else 21)]
    with serving("registry") as server:
        env = new_pod("last") | {"KERNELPKG_TRUSTED_KEYS": key}
        kernelpkg(
            "run", "chat", "--registry", server.url, "--require-warm", *tool(*kernels), env=env
        )


@pytest.mark.slow
def test_pods_push_at_once_to_the_hub(tmp_path):
    kernels = [GEMM.replace("gemm.1", f"gemm.{n}") for n in range(4)]
    kernelpkg("keygen", "key")
    push = "run", "chat", "--registry", "hf://org/kernels", "--push", "--key", "key"
    with serving_hub(tmp_path) as hub:
        envs = [hub.environment | new_pod(f"pod{n}") for n in range(5)]
        pods = [start("-m", "kernelpkg", *push, *tool(k), env=envs.pop()) for k in kernels]
        assert all("pushed chat==" in finish(pod).stderr for pod in pods)
        kernelpkg(*push, "--require-warm", *tool(*kernels), env=envs.pop())


@pytest.mark.slow
def test_each_engine_release_has_its_own_versions():
    old = install("vllm", "1.0")
    publish("for 1.0", env=old)
    Path("site/vllm-1.0.dist-info").rename("site/vllm-2.0.dist-info")
    pushed, _ = run("chat", *REGISTRY, "--push", *tool(GEMM), env=old | new_pod("upgraded"))
    assert pushed["push"]["version"] == "2" and "package:vllm 1.0" in pushed["unused"]["chat"]
    assert taken("chat", *REGISTRY, "--require-warm", env=old | new_pod("next")) == "made now"
    Path("site/vllm-2.0.dist-info").rename("site/vllm-1.0.dist-info")
    assert taken("chat", *REGISTRY, env=old | new_pod("rolled back")) == "for 1.0"


@pytest.mark.slow
def test_the_release_commands_take_an_app():
    assert [publish("a"), publish("b"), publish("c", env=B200)] == ["1", "2", "3"]
    pins = report("lock", "chat", *REGISTRY, "-o", "lock")["bundles"]
    assert sorted(pin["version"] for pin in pins) == ["2", "3"]
    publish("d")
    assert taken("chat", *REGISTRY, "--lock", "lock", env=new_pod("locked")) == "b"
    assert taken(*REGISTRY, "--lock", "lock", env=new_pod("other") | B200) == "c"
    assert taken("chat==1", *REGISTRY, env=new_pod("named")) == "a"
    changes = report("diff", "lock", "chat", *REGISTRY)["changes"]
    assert sorted((c["change"], c["new"]) for c in changes) == [("rebuilt", "4"), ("reused", "3")]

    kernelpkg("mirror", "chat", *REGISTRY, "--to", "copy")
    assert sorted(versions("copy")) == ["3", "4"]
    image = new_pod("image")
    (module,) = report("download-kernels", "chat", "--registry", "copy", env=image)["modules"]
    assert (module["version"], module["state"]) == ("4", "ready")
    kernelpkg("status", "chat", env=image)
    assert taken("chat", "--require-warm", env=image | {"KERNELPKG_ON_MISS": "error"}) == "d"
    assert (
        "unknown module 'chta'" in kernelpkg("download-kernels", "chta", *REGISTRY, code=1).stderr
    )


@pytest.mark.slow
def test_a_restart_asks_for_a_newer_version_and_does_without_a_registry_that_is_down():
    publish("a")
    with serving("registry") as server:
        pod = new_pod("pod") | {"KERNELPKG_REGISTRY": server.url, "KERNELPKG_ALLOW_UNSIGNED": "1"}
        assert taken("chat", env=pod) == "a"
        publish("b")
        assert taken("chat", env=pod) == "b"
    assert taken("chat", "--require-warm", env=pod) == "b"


@pytest.mark.slow
def test_a_recording_is_published_once_and_never_again_after_its_yank():
    assert [publish("a"), publish("a"), publish("b"), publish("a")] == ["1", "1", "2", "3"]
    kernelpkg("yank", "chat==3", *REGISTRY, "--reason", "it hangs")
    flags = "--name", "chat", "--publish", "registry"
    result = kernelpkg("record", *flags, *tool(GEMM), env={"CONTENT": "a"}, code=1)
    assert "it hangs" in result.stderr
    kept = result.stderr.partition("it is kept in ")[2].partition(",")[0]
    assert taken(kept, env=new_pod("pod")) == "a"


@pytest.mark.slow
def test_a_secret_is_never_pushed_and_a_failed_push_is_only_a_warning():
    secret = {"CONTENT": "hf_0123456789abcdef", "HF_TOKEN": "hf_0123456789abcdef"}
    result, printed = run("chat", *REGISTRY, "--push", *tool(GEMM), env=secret)
    assert "holds the value of HF_TOKEN" in printed and not Path("registry").exists()
    assert "HF_TOKEN" in result["push"]["error"]

    Path("registry").write_text("not a folder")
    result, printed = run("chat", *REGISTRY, "--push", *tool(GEMM), env=new_pod("pod"))
    assert result["ok"] and result["push"]["error"] and "warning: cannot push to chat" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record --name topk --publish registry", "topk names a module"),
        ("record --name table --publish registry", "table is a module at"),
        ("record --name chat --publish http://127.0.0.1:1", "would refuse an unsigned APP"),
        ("record --publish registry", "--publish needs --name"),
        ("run chat --push", "--push needs an APP and a --registry"),
        ("run ./chat --push --registry registry", "is not a module name"),
        ("run --health-url file:///etc/passwd", "--health-url is not an HTTP URL"),
    ],
)
def test_a_mistake_is_refused_before_the_command_starts(arguments, message):
    Path("files").mkdir()
    Path("files/a").touch()
    kernelpkg("pack", "files", "--name", "table", "--version", "1", "--publish", "registry")
    command = "--", sys.executable, "-c", "open('started', 'w')"
    result = kernelpkg(*arguments.split(), *command, code=None)
    assert result.returncode and message in result.stderr and not Path("started").exists()
