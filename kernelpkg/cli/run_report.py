"""The report that ends `kernelpkg run`: what was served, and what was still compiled or tuned."""

from collections.abc import Mapping, Sequence

from kernelpkg import log
from kernelpkg.capture.session import Usage
from kernelpkg.cli.output import plain, print_error, print_json
from kernelpkg.errors import MissError
from kernelpkg.model.codec import Json
from kernelpkg.runtime.journal import Event


def report(
    caches: Sequence[Usage],
    modules: Sequence[Event],
    unused: Mapping[str, str],
    status: int,
    require_warm: bool,
    as_json: bool,
) -> bool:
    """Print it, to stderr unless it is JSON. Returns whether the run is as warm as required."""
    cold = [usage.tool.name for usage in caches if usage.added]
    cold += [event.name for event in modules if event.outcome != "served"]
    passed = not (cold and require_warm)
    if as_json:
        print_json(
            {
                "ok": passed and not status,
                "status": status,
                "warm": not cold,
                "caches": list(map(_to_json, caches)),
                "modules": [event._asdict() for event in modules],
                "unused": dict(unused),
            }
        )
    else:
        lines = [*map(_describe, caches)]
        lines += (
            f"{e.name}: {e.outcome}" + (f" ({e.reason})" if e.reason else "") for e in modules
        )
        verdict = f"not warm: {', '.join(cold)}" if cold else "warm: nothing was compiled or tuned"
        verdict += f" (the command exited with {status})" if status else ""
        log.info(plain("\n  ".join([verdict, *lines])))
    if not passed:
        print_error(
            MissError(
                f"the start was not warm: {', '.join(cold)}",
                "`kernelpkg record` the command again, and give `run` the result",
            )
        )
    return passed


def _work(usage: Usage) -> str:
    return (
        "tuned" if usage.tool.is_tuning else "fetched" if usage.tool.recognised_by else "compiled"
    )


def _to_json(usage: Usage) -> Json:
    return {
        "name": usage.tool.name,
        "seeded": usage.seeded,
        "served": usage.served,
        "added": usage.added,
        "moved_to": list(map(str, usage.moved_to)),
    }


def _describe(usage: Usage) -> str:
    served = "" if usage.served is None else f", {usage.served} served"
    line = f"{usage.tool.name}: {usage.seeded} seeded{served}, {len(usage.added)} {_work(usage)}"
    if usage.moved_to:
        line += (
            f" (the command chose the folder {usage.moved_to[0]}; "
            f"set {usage.tool.variable} to that, and it is seeded)"
        )
    return line
