import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelpkg.model.arch import Arch, Cuda, parse_arch, parse_cuda
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.model.resolve import Candidate, rank, resolve
from tests.support import strategies


def candidate(text, kind="cubin", where="", **requires):
    arch, _, cuda = text.partition(" ")
    return Candidate(
        text, kind, Target(parse_arch(arch), parse_cuda(cuda or "13")), requires, where
    )


def test_preference_is_nearest_minor_then_a_f_plain_then_newest_cuda():
    best_first = ["103a 13.0", "103a 12.9", "103f", "103", "100f", "100"]
    remaining = [candidate(text) for text in reversed(best_first)]
    for expected in best_first:
        chosen = resolve(Host(Arch(10, 3)), remaining).chosen
        assert chosen.digest == expected
        remaining.remove(chosen)


@pytest.mark.parametrize(("built", "gpu"), [("sm_100a", "10.3"), ("sm_90a", "10.0")])
def test_an_a_target_misses_on_any_other_gpu(built, gpu):
    chosen, (verdict,) = resolve(Host(parse_arch(gpu)), [candidate(built)])
    assert chosen is None
    assert verdict.reason == f"{built} does not run on a {gpu} GPU"


def test_an_old_driver_takes_the_older_cuda():
    host = Host(Arch(9, 0), driver="570.86", driver_cuda=Cuda(12, 8))
    chosen, trace = resolve(host, [candidate("90 13.0"), candidate("90 12.9")])
    assert chosen.digest == "90 12.9"
    assert trace[1].reason == "CUDA 13.0 needs driver 580 or newer, and this host has 570.86"


FACTS = {"cpu": "x86_64", "glibc": "2.36", "glibcxx": "3.4.30", "tvm-ffi": "0.1.9", "cuda": "13.0"}


@pytest.mark.parametrize(
    ("built", "requires", "reason"),
    [
        ("90 13.0", {"cpu": "x86_64", "glibc": "2.4", "tvm-ffi": "0.1.9"}, None),
        ("90 12.8", {}, "needs the CUDA 12 runtime, and this host uses 13"),
        ("90", {"cpu": "aarch64"}, "needs cpu aarch64, and this host has x86_64"),
        ("90", {"glibc": "2.38"}, "needs glibc 2.38 or newer, and this host has 2.36"),
        ("90", {"glibcxx": "3.4.32"}, "needs glibcxx 3.4.32 or newer, and this host has 3.4.30"),
        ("90", {"tvm-ffi": "0.1.10"}, "needs tvm-ffi 0.1.10 or newer, and this host has 0.1.9"),
        ("90", {"from-the-future": "1"}, "needs from-the-future 1, and this host has none"),
    ],
)
def test_a_library_needs_its_host(built, requires, reason):
    host = Host(Arch(9, 0), fact=FACTS.get)
    assert resolve(host, [candidate(built, "library", **requires)]).trace[0].reason == reason


def test_a_cubin_ignores_the_runtime_of_the_process():
    assert resolve(Host(Arch(9, 0), fact=FACTS.get), [candidate("90 12.8")]).chosen


def test_costly_checks_stop_at_the_first_pass_and_ties_go_to_the_earlier():
    asked = []

    def objection(item):
        asked.append(item.where)
        return "damaged" if item.where == "first" else None

    offers = [candidate("90", where=where) for where in ("first", "second", "third")]
    assert resolve(Host(Arch(9, 0)), offers, objection).chosen.where == "second"
    assert asked == ["first", "second"]


def test_a_lock_admits_only_its_bundles():
    chosen, trace = resolve(Host(Arch(9, 0)), [candidate("90a"), candidate("90")], locked={"90"})
    assert (chosen.digest, trace[1].reason) == ("90", "is not in the lock file")


@given(
    st.builds(Host, strategies.gpus, st.none() | strategies.cudas),
    st.lists(strategies.targets, unique=True, max_size=40),
    st.randoms(),
)
def test_the_choice_is_the_best_that_runs_in_any_order(host, targets, random):
    offers = [Candidate(str(target), "cubin", target, {}, "") for target in targets]
    runnable = [c for c in offers if why_not("cubin", c.target, {}, host) is None]
    chosen, trace = resolve(host, offers)

    assert sorted(v.candidate.digest for v in trace) == sorted(c.digest for c in offers)
    assert [v.candidate for v in trace if not v.reason] == ([chosen] if runnable else [])
    assert all(rank(chosen.target) <= rank(other.target) for other in runnable)
    assert resolve(host, random.sample(offers, len(offers))).chosen == chosen
