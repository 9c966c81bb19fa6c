"""Running a command with mounts of its own, which vanish when it ends."""

import shlex
import subprocess
import sys

import pytest

from tests.support.program import environment, finish

KERNELPKG = f"{shlex.quote(sys.executable)} -m kernelpkg"


def with_own_mounts(script, env=None, code=0):
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*unshare, "mount -t tmpfs none /mnt"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return finish(subprocess.Popen([*unshare, script], env=environment(env), **pipes), code)
