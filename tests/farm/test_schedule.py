"""The order of work, and the limits that it keeps to."""

import asyncio
import gc
import os
import signal
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_farm.compile.failure import Failure
from build_farm.compile.task_dir import TaskResult, Usage
from build_farm.schedule import sharing
from build_farm.schedule.budget import reserve_budget
from build_farm.schedule.history import Cost
from build_farm.schedule.node import NodeLostError
from build_farm.schedule.resources import Resources, available
from build_farm.schedule.scheduler import Job, Scheduler, Stage
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError
from kernelpkg.settings import load_settings
from tests.farm.kit import module, wrapped_gxx, write
from tests.support.program import kernelpkg, start

NEW, OLD = (Toolchain("nvcc", "", "", version) for version in ("13.0.1", "12.8.1"))


class Machine:
    """A node whose jobs are names. It kills one that starts with more than `room` beside it."""

    def __init__(self, cpus, memory, toolchains=(NEW,), room=99, is_lost=False, most_tasks=0):
        self.name, self.resources, self.toolchains = "node", Resources(cpus, memory), toolchains
        self.room, self.is_lost, self.most_tasks = room, is_lost, most_tasks or cpus
        self.running, self.crowds = set(), []

    async def run(self, name):
        if self.is_lost:
            raise NodeLostError
        self.running.add(name)
        self.crowds.append("".join(sorted(self.running)))
        await asyncio.sleep(0.01)
        is_killed = name == "a" and len(self.running) > 1 + self.room
        await asyncio.sleep(0.01)
        self.running.remove(name)
        return TaskResult(name, Failure("memory", "") if is_killed else None, "", Usage())


def run(nodes, **jobs):
    async def main():
        scheduler = Scheduler(nodes)
        runs = [
            scheduler.run(Job("", n, Stage.COMPILE, t.identity, Cost(s, m), lambda _, n=n: n))
            for n, (s, m, t) in jobs.items()
        ]
        return await asyncio.gather(*runs, return_exceptions=True)

    return asyncio.run(main())


def test_longest_first_within_the_memory_and_an_oversized_job_still_runs():
    node = Machine(cpus=3, memory=10)
    run([node], a=(1, 2, NEW), b=(9, 6, NEW), c=(8, 6, NEW), d=(7, 2, NEW), e=(2, 99, NEW))
    assert node.crowds == ["b", "bd", "abd", "c", "e"]


@pytest.mark.parametrize(
    ("seconds", "memory", "most"),
    [
        ((60, 60, 60), 9, 3),
        ((60, 60, 60, 60, 60), 9, 3),
        ((60, 60, 60), 2, 2),
        ((90, 30, 30), 9, 2),
    ],
)
def test_the_last_jobs_share_the_cpus_if_they_fit_and_none_is_much_longer(seconds, memory, most):
    node = Machine(cpus=2, memory=memory, most_tasks=4)
    run([node], **{name: (s, 1, NEW) for name, s in zip("abcde", seconds, strict=False)})
    assert node.crowds[:2] == ["a", "ab"] and max(map(len, node.crowds)) == most


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 4))
def test_the_time_of_shared_jobs_is_that_of_a_simulation(seconds, cpus):
    left, clock = seconds, 0
    while left:
        clock += max(1, len(left) / cpus)
        left = [length - 1 for length in left if length > 1]
    assert sharing._all_at_once(seconds, cpus) == pytest.approx(clock)


@pytest.mark.parametrize(("generated", "patience", "most"), [(True, 300, 3), (False, 5, 2)])
def test_only_the_units_of_a_generated_module_share_the_cpus(generated, patience, most, tmp_path):
    if available().cpus < 2:
        pytest.skip("needs two CPUs")
    meet = f"""
case "$*" in -c*" "[abc].ii*)
  touch {tmp_path}/running.$$
  for _ in $(seq {patience}); do
    ls {tmp_path}/running.* | wc -l >>{tmp_path}/seen
    grep -q 3 {tmp_path}/seen && break || sleep 0.1
  done
  rm {tmp_path}/running.$$
esac
exec $GXX "$@"
"""
    files = {f"{name}.cc": f"int {name}() {{ return 1; }}\n" for name in "abc"}
    folder = module(tmp_path / "m", files, kind="library", sources=[*files], generated=generated)
    kernelpkg(
        "prewarm",
        folder,
        env={"CXX": wrapped_gxx(tmp_path, meet)},
        preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]),
    )
    assert max(map(int, (tmp_path / "seen").read_text().split())) == most


def test_a_finished_job_leaves_its_span_and_none_of_its_data():
    class Text(str):
        pass

    def job(text):
        return Job("", "unit", Stage.COMPILE, NEW.identity, Cost(1, 1), lambda _: text, text)

    scheduler = Scheduler([Machine(cpus=1, memory=9)])
    text = weakref.ref(asyncio.run(scheduler.run(job(Text("megabytes of it")))).value)
    gc.collect()
    assert text() is None
    assert [(span.name, span.result) for span in scheduler.spans] == [("unit", "ok")]


def test_each_retry_halves_the_jobs_beside_it():
    node = Machine(cpus=8, memory=80, room=0)
    outcomes = run([node], **{name: (9 if name == "a" else 1, 1, NEW) for name in "abcdefgh"})
    assert [outcome.failure for outcome in outcomes] == [None] * 8
    assert node.crowds[-1] == "a"


def test_a_node_takes_only_its_own_toolchains_and_a_lost_one_gives_its_jobs_back():
    old, lost, new = Machine(1, 9, [OLD]), Machine(4, 9, is_lost=True), Machine(1, 9)
    run([old, lost, new], a=(3, 1, NEW), b=(2, 1, OLD), c=(1, 1, NEW))
    assert (old.crowds, sorted(new.crowds)) == (["b"], ["a", "c"])
    (error,) = run([old, lost], a=(1, 1, NEW))
    assert isinstance(error, BuildError)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 7000\nanon_thp 0\n",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/unseen\n2:cpu,cpuacct:/docker/unseen\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.stat": "cache 7000\ntotal_rss 1000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_cgroup_holds(tmp_path, files):
    write(tmp_path, {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:    50 kB\n"})
    assert available(tmp_path).memory == 50 * 1024
    assert available(write(tmp_path, files)) == Resources(1, 8000)


HOLDER = """
import threading, time
from build_farm.schedule.budget import reserve_budget
from build_farm.schedule.resources import Resources
from kernelpkg.cache.layers import Cache
from kernelpkg.settings import load_settings
with reserve_budget(Cache(load_settings()), Resources(2, 10), 6, threading.Event()):
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_background_builds_share_one_budget(ending, monkeypatch):
    monkeypatch.setenv("KERNELPKG_TIMEOUT", "3")

    def admitted(cpus, memory):
        event = threading.Event()

        def take():
            with reserve_budget(
                Cache(load_settings()), Resources(cpus, 10), memory, threading.Event()
            ):
                event.set()

        threading.Thread(target=take, daemon=True).start()
        return event

    with start("-c", HOLDER) as holder:
        try:
            holder.stdout.readline()
            assert admitted(cpus=2, memory=4).wait(30)
            waiting = admitted(cpus=9, memory=5), admitted(cpus=1, memory=1)
            assert not any(event.wait(0.3) for event in waiting)
            holder.send_signal(ending)
            assert all(event.wait(30) for event in waiting)
        finally:
            holder.kill()
