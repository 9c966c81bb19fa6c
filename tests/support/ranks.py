"""Real torch.distributed ranks, which talk over gloo on loopback."""

import json
import textwrap

from tests.support.program import python

# The ranks are forked, so that torch is imported once. `main(rank, join)` returns any JSON value.
_LAUNCHER = """
import datetime, json, os, sys, traceback
import torch, torch.distributed as dist
{script}
def run(rank, count, folder):
    def join():
        store, timeout = f"file://{{folder}}/store", datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store, timeout, count, rank)
    result = main(rank, join)
    dist.barrier()
    with open(f"{{folder}}/{{rank}}.json", "w") as file:
        json.dump(result, file)

for rank in range({count}):
    if not os.fork():
        try:
            run(rank, {count}, sys.argv[1])
        except BaseException:
            traceback.print_exc()
        os._exit(0)
for _ in range({count}):
    os.wait()
"""


def run_ranks(script, count, folder):
    """Each rank's result. The ranks start in `folder`."""
    source = _LAUNCHER.format(script=textwrap.dedent(script), count=count)
    python(source, folder, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
