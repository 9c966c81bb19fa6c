"""The action, the Dockerfile and the pod: their own kernelpkg commands, run as they would be."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.bundles import entries
from tests.support.mounts import KERNELPKG, with_own_mounts
from tests.support.program import REPO, environment, kernelpkg

ACTION = yaml.safe_load((REPO / "action.yml").read_text())
AS_USER = "unshare --user --map-user=1000 --map-group=1000"
READ_ONLY_ROOT = "mount -o remount,bind,ro /"
BARE = dict.fromkeys(("KERNELPKG_CACHE", "KERNELPKG_REGISTRY", "KERNELPKG_ARCH"))


@pytest.fixture
def lock(scale, registry, server, tmp_path):
    env = {"KERNELPKG_CACHE": tmp_path / "farm"}
    kernelpkg("build", scale, "--arch", "9.0", "--publish", registry, env=env)
    kernelpkg("lock", scale, "--registry", registry, "-o", tmp_path / "my kernels.lock", env=env)
    return tmp_path / "my kernels.lock"


def localised(path, server):
    """An example, with its folders under /mnt and its registry on loopback."""
    text = path.read_text().replace("https://kernels.example.com", server.url)
    return re.sub(r"/(opt|var|etc)/kernels", r"/mnt/\1", text)


def test_the_dockerfile(lock, server):
    script = ["mount -t tmpfs none /mnt", "mkdir /mnt/opt"]
    for line in localised(REPO / "examples/docker/Dockerfile", server).splitlines():
        match line.split(" ", 1):
            case "COPY", rest if rest.startswith("kernelpkg.lock"):
                script.append(f"cp {shlex.quote(str(lock))} {rest.split()[1]}")
            case "ENV", assignment:
                script.append(f"export {assignment}")
            case "USER", _:
                script += ["mount -o remount,ro /mnt", READ_ONLY_ROOT]
            case "RUN", command if "kernelpkg " in command:
                script.append(f"{AS_USER} env {command.replace('kernelpkg ', f'{KERNELPKG} ')}")
    output = with_own_mounts("\n".join(script), BARE).stdout
    assert re.findall(r"ready +(\w+)", output) == ["registry", "cache"]


def test_the_pod(lock, server):
    spec = yaml.safe_load(localised(REPO / "examples/kubernetes/pod.yaml", server))["spec"]
    (download,), (serve,) = spec["initContainers"], spec["containers"]

    def within(container, command):
        variables = [f"{item['name']}={item['value']}" for item in container["env"]]
        return f"{AS_USER} env {shlex.join([*variables, sys.executable, *command])}"

    rank = within(serve, ["-c", "import kernelpkg; print(kernelpkg.get('scale').state)"])
    script = f"""
        mount -t tmpfs none /mnt && mkdir /mnt/etc /mnt/var
        cp {shlex.quote(str(lock))} /mnt/etc/kernelpkg.lock
        {READ_ONLY_ROOT}
        {within(download, ["-m", *download["command"]])} >&2
        mount -o remount,ro /mnt
        export KERNELPKG_ARCH=9.0
        {within(serve, ["-m", *serve["startupProbe"]["exec"]["command"]])} >&2
        for rank in 0 1 2 3 4 5 6 7; do {rank} & done; wait
    """
    assert with_own_mounts(script, BARE).stdout.count("ready") == 8
    assert server.count("index/") == 1


def test_the_actions_steps(lock, server, tmp_path):
    inputs = {"lock": lock.name, "registry": server.url, "arch": "9.0", "cuda": ""}
    runner = {"RUNNER_TEMP": tmp_path, "RUNNER_ARCH": "X64", "GITHUB_ENV": tmp_path / "env"}

    def run_action():
        (tmp_path / "env").write_text("")
        for step in (step for step in ACTION["runs"]["steps"] if "run" in step):
            env = BARE | runner | {"GITHUB_OUTPUT": tmp_path / "output"}
            env |= dict(line.split("=") for line in (tmp_path / "env").read_text().split())
            for name, value in step.get("env", {}).items():
                env[name] = re.sub(r"\${{ inputs\.(\w+) }}", lambda m: inputs[m[1]], value)
            script = step["run"].replace("python3", sys.executable)
            command = ["bash", "-eo", "pipefail", "-c", script]
            subprocess.run(command, env=environment(env), cwd=tmp_path, check=True)
        return re.findall("key=(.*)", (tmp_path / "output").read_text())[-1]

    key = run_action()
    assert len(entries(tmp_path / "kernelpkg")) == 1
    server.requests.clear()
    assert run_action() == key
    assert not server.requests
    lock.write_text(lock.read_text().replace("1.0.0", "1.0.1"))
    assert run_action() != key


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_the_action_and_the_example(tmp_path):
    """actionlint reads only workflows, so the action's steps are also checked as one."""
    for folder in (".git", ".github/workflows", "third_party/kernelpkg"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(REPO / "action.yml", tmp_path / "third_party/kernelpkg")
    shutil.copy(REPO / "examples/ci/github.yml", tmp_path / ".github/workflows")
    workflow = {
        "on": {
            "workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}
        },
        "jobs": {"steps": {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}},
    }
    (tmp_path / ".github/workflows/steps.yml").write_text(yaml.safe_dump(workflow))
    result = subprocess.run(
        ["actionlint"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (0, "")
