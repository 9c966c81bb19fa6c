"""The same plan on a real Ray cluster, whose nodes cannot see the driver's files."""

import importlib.util
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.farm.kit import KERNEL, Toolkit, build, module, slices, write
from tests.farm.test_patches import diff
from tests.support import processes
from tests.support.program import environment, eventually, finish, kernelpkg, start

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Gives the process that runs it, its address, and each node's toolkit."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # so Ray stays on loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Without this file, Ray asks the clouds' metadata services where it is, even with reports off.
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", {"ray_bootstrap_config.yaml": "{}"})))
    (driver := tmp_path / "driver").mkdir()
    monkeypatch.setenv("KERNELPKG_CACHE", str(driver / "cache"))
    hide = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs none {driver} && exec "$@"', "sh"]
    if subprocess.run([*hide, "true"], check=False).returncode:
        hide = []
    kits = [Toolkit(tmp_path / name) for name in ("head", "second")]
    nodes = [{"CUDA_HOME": str(k.home), "KERNELPKG_CACHE": f"{k.home}/cache"} for k in kits]
    script = [sys.executable, "-P", Path(__file__).with_name("ray_cluster.py")]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,  # for the paths of Ray's sockets
        subprocess.Popen(
            [*hide, *script, *map(json.dumps, nodes)],
            env=environment({"RAY_TMPDIR": short}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        yield process, address, kits


@pytest.mark.slow
def test_a_matrix_survives_a_killed_node_and_equals_a_local_build(cluster, tmp_path):
    process, address, (head, second) = cluster
    top = tmp_path / "driver" / "modules"
    write(top, {"common/deep/v.h": '#include "../../up.h"\n', "up.h": "#define VALUE 1\n"})
    files = {
        "k.cu": "#include <v.h>\n" + KERNEL,
        "p.patch": diff("#define VALUE 1\n", "#define VALUE 2\n", "../up.h"),
    }
    module(
        top / "a", files, name="a", include_dirs=["link"], patches=["p.patch"], archs=["8.0", "9.0"]
    )
    (top / "a/link").symlink_to("../common/deep")
    files = {
        "a.cc": 'enum { N = 9, DELTA = 2 }; static_assert(LIMIT == 7); asm(".incbin \\"data\\"");',
        "data": "1",
        "k.cu": "__global__ void k() {}",
        "map": "{ local: *; };",
    }
    options = {"sources": ["a.cc", "k.cu"], "link_flags": ["-Wl,--version-script=map"]}
    options["cxx_flags"] = "-DLIMIT='N -DELTA' -Wa,-I${.}"
    module(top / "b", files, name="b", kind="library", **options)
    module(top / "a2", {"k.cu": "#include <v.h>\n" + KERNEL}, name="a2", include_dirs=["../a/link"])
    second.before_ptxas("sleep 600")

    trace = tmp_path / "trace"
    driver = start("-m", "kernelpkg", "build", top, "--ray", address, "--trace", trace, "--json")
    eventually(lambda: second.compiles or driver.poll() is not None, timeout=300)
    print("kill", file=process.stdin, flush=True)
    result = finish(driver)

    assert "its units go to the other nodes" in result.stderr
    assert (head.compiles, second.compiles) == (4, 1)
    assert len({event["pid"] for event in slices(trace, "compile")}) == 2
    eventually(lambda: not processes.mentioning(second.home / "cache/tmp"), timeout=60)
    local = build(top, env={"KERNELPKG_CACHE": tmp_path / "local"})
    assert [c["digest"] for c in json.loads(result.stdout)["cells"]] == [c["digest"] for c in local]

    # The driver checks what a node has read against its own files.
    header = write(tmp_path, {"absolute.h": "#define VALUE 1\n"}) / "absolute.h"
    folder = module(top / "c", {"k.cu": f'#include "{header}"\n' + KERNEL})
    head.before_ptxas(f"echo >>{header}")
    assert "absolute.h differs" in kernelpkg("build", folder, "--ray", address, code=1).stderr


def test_a_bad_address_is_refused_at_once(scale):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot reach Ray" in kernelpkg("build", scale, "--ray", address, code=1).stderr
    assert "not a Ray address" in kernelpkg("build", scale, "--ray", "local", code=1).stderr
