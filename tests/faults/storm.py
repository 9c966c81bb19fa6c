"""Clients of one cache, its background worker, `run` and `record`, all killed at random.

    python -m tests.faults.storm TRUTH.json SEED KILLS

TRUTH.json maps each module to the hashes that its files must have, and `wrappers.py` works in its
folder. A client that sees anything else, hangs or crashes ends the run with a non-zero status.
"""

import functools
import hashlib
import importlib
import io
import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import click

import kernelpkg
from kernelpkg.cache.install import damage_of
from kernelpkg.cache.layers import walk_entries
from kernelpkg.cli import cli
from tests.faults import wrappers
from tests.support.processes import mentioning

CLIENTS = 32
WRAPPERS = [wrappers.run] * 3 + [wrappers.record] * 2
HANG_SECONDS = 300
CACHE = Path(os.environ["KERNELPKG_CACHE"])


def load(module, expected):
    handle = kernelpkg.get(module)
    handle.wait()
    with suppress(FileNotFoundError):  # gc may take it at any time
        for name, digest in expected.items():
            assert hashlib.sha256((handle.path / name).read_bytes()).hexdigest() == digest, name


def inspect():
    for _, entry in walk_entries(CACHE):
        with suppress(FileNotFoundError):
            before = entry.stat()
            damage = damage_of(entry)
            after = entry.stat()
            replaced = (before.st_ino, before.st_ctime_ns) != (after.st_ino, after.st_ctime_ns)
            assert damage is None or replaced, f"{entry}: {damage}"


def step(chance, truth):
    module = chance.choice(sorted(truth))
    action = chance.choices(
        ["load", "prewarm", "download-kernels", "gc", "inspect"], [6, 3, 3, 1, 2]
    )[0]
    if action == "load":
        load(module, truth[module])
    elif action == "inspect":
        inspect()
    else:
        argument = f"--max-size={chance.choice([0, 300, 600])}kB" if action == "gc" else module
        if cli.main([action, argument], standalone_mode=False):
            return "refused"
    return action


def repeat(action, seed, tally):
    chance = random.Random(seed)
    try:
        while True:
            time.sleep(chance.expovariate(1))
            signal.alarm(HANG_SECONDS)
            os.write(tally, f"{action(chance)}\n".encode())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def quiet_step(chance, truth):
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return step(chance, truth)
    except kernelpkg.KernelpkgError:
        return "refused"


def kill_worker(chance):
    """Kill a background worker of this cache. Return False if there is none."""
    workers = [pid for pid, line in mentioning(CACHE / "jobs").items() if "--job" in line]
    with suppress(ProcessLookupError, IndexError):
        os.kill(chance.choice(workers), signal.SIGKILL)
        return True
    return False


def main(truth, seed, kills):
    chance = random.Random(seed)
    tally = os.open("tally", os.O_RDWR | os.O_CREAT | os.O_APPEND)
    for command in ("prewarm", "download-kernels", "gc", "run", "record"):  # imported only once
        cli.get_command(click.Context(cli), command)
    for module in (
        "kernelpkg.registry.http",
        "kernelpkg.runtime.job",
        "build_farm.build",
        "filelock",
    ):
        importlib.import_module(module)

    def spawn(action):
        own_seed = chance.random()
        return os.fork() or repeat(action, own_seed, tally)

    def end(pid):
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL

    def outcomes():
        return Counter(Path("tally").read_text().splitlines())

    client = functools.partial(quiet_step, truth=truth)
    clients = [spawn(client) for _ in range(CLIENTS)]
    others = [spawn(functools.partial(step, slot=n)) for n, step in enumerate(WRAPPERS)]
    healthy = True
    try:
        while sum(n for outcome, n in outcomes().items() if "killed" in outcome) < kills:
            time.sleep(chance.uniform(0, 0.6))
            if chance.random() < 0.25 and kill_worker(chance):
                os.write(tally, b"killed worker\n")
            else:
                healthy &= end(clients.pop(chance.randrange(CLIENTS)))
                clients.append(spawn(client))
                os.write(tally, b"killed client\n")
    finally:
        healthy &= all(list(map(end, clients + others)))
    print(json.dumps(outcomes()))
    sys.exit(not healthy)


if __name__ == "__main__":
    os.chdir((path := Path(sys.argv[1]).absolute()).parent)
    main(json.loads(path.read_text()), int(sys.argv[2]), int(sys.argv[3]))
