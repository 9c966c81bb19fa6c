"""Workers that download, build, load and gc on one cache, while this process kills them at random.

    python -m tests.faults.storm TRUTH.json SEED KILLS

TRUTH.json maps each module to the hashes that its files must have. A worker that sees anything
else, hangs or crashes ends the run with a non-zero status.
"""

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
from tests.support.processes import mentioning

WORKERS = 32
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


def work(seed, truth, tally):
    chance = random.Random(seed)
    try:
        while True:
            time.sleep(chance.expovariate(1))
            signal.alarm(HANG_SECONDS)
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    outcome = step(chance, truth)
            except kernelpkg.KernelpkgError:
                outcome = "refused"
            os.write(tally, f"{outcome}\n".encode())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main(truth, seed, kills):
    chance = random.Random(seed)
    tally = os.open(CACHE.with_name("tally"), os.O_RDWR | os.O_CREAT | os.O_APPEND)
    for command in ("prewarm", "download-kernels", "gc"):  # imported once, and not by each worker
        cli.get_command(click.Context(cli), command)
    for module in (
        "kernelpkg.registry.http",
        "kernelpkg.runtime.job",
        "build_farm.build",
        "filelock",
    ):
        importlib.import_module(module)

    def spawn():
        worker_seed = chance.random()
        return os.fork() or work(worker_seed, truth, tally)

    def end(worker):
        os.kill(worker, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGKILL

    workers = [spawn() for _ in range(WORKERS)]
    healthy = True
    try:
        for _ in range(kills):
            time.sleep(chance.uniform(0, 0.4))
            jobs = [pid for pid, line in mentioning(CACHE / "jobs").items() if "--job" in line]
            if jobs and chance.random() < 0.2:
                with suppress(ProcessLookupError):
                    os.kill(chance.choice(jobs), signal.SIGKILL)
            else:
                healthy &= end(workers.pop(chance.randrange(WORKERS)))
                workers.append(spawn())
    finally:
        healthy &= all(list(map(end, workers)))
    print(json.dumps(Counter(CACHE.with_name("tally").read_text().split())))
    sys.exit(not healthy)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2]), int(sys.argv[3]))
