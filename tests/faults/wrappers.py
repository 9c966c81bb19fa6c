"""Steps of the storm that start `run` or `record`, and kill most at a random moment.

They work in the current folder, which has `kernels/files`: what each seeded or recorded entry must
hold. Runs share a home, and move to a new one every few seconds, as to a new pod.
"""

import os
import select
import signal
import time
from pathlib import Path

from kernelpkg.capture.forks import die_with
from kernelpkg.cli import cli
from tests.support.bundles import snapshot

PUBLISHED = "caches/deepgemm==1.0"
POD_SECONDS = 5
# An entry may be missing, in a cold start. One that is there must be whole.
CHECK = """
seeded=$DG_JIT_CACHE_DIR/cache; test -e "$seeded" || exit 0
! LC_ALL=C diff -r kernels/files/cache "$seeded" 2>&1 | grep -v '^Only in kernels/files/cache:'
"""
FILL = 'cp -r kernels/files/cache "$DG_JIT_CACHE_DIR"'


def run(chance, slot):
    module = PUBLISHED if slot else "kernels"
    return wrap(chance, "run", module, "--", "sh", "-c", CHECK)


def record(chance, slot):
    out = Path("recordings", str(slot))
    outcome = wrap(chance, "record", "-o", str(out), "--", "sh", "-c", FILL)
    if outcome == "record" or (out / "caches~deepgemm").exists():
        assert (out / "caches~deepgemm/module.toml").is_file()
        assert snapshot(out / "caches~deepgemm/files") == snapshot(Path("kernels/files"))
    return outcome


def wrap(chance, *arguments):
    """Run a subcommand in a fork. Return its name if it succeeds, and `killed NAME` if killed."""
    parent = os.getpid()
    with open(os.memfd_create("output"), "r+", errors="replace") as output:
        if not (pid := os.fork()):
            try:
                die_with(parent)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                os.environ["HOME"] = os.path.abspath(f"homes/{time.time() // POD_SECONDS:.0f}")
                cli.main(arguments)
            finally:
                os._exit(1)
        with open(os.pidfd_open(pid)) as ended:
            lifetime = 10 ** chance.uniform(-2, 0.5)  # spread, to suit a slow machine or a fast one
            if chance.random() < 0.8 and not select.select([ended], [], [], lifetime)[0]:
                os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        assert code in (0, -signal.SIGKILL), f"{arguments[:3]} exited with {code}:\n{output.read()}"
    return f"killed {arguments[0]}" if code else arguments[0]
