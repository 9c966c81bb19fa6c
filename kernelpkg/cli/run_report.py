"""The report that ends `kernelpkg run`: the verdict, and then its evidence."""

import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from kernelpkg import log
from kernelpkg.capture import secrets
from kernelpkg.capture.evidence import Work
from kernelpkg.capture.preparation import TUNING_DECLINED
from kernelpkg.capture.verdict import UNOBSERVED, Report, Usage, some
from kernelpkg.errors import MissError
from kernelpkg.model.codec import Json
from kernelpkg.settings import Settings
from kernelpkg.text import plain

_WIDTH = 100
_MOST_LINES = 8  # for each tool; --json lists all
_LONGEST_COMMAND = 400


def print_report(report: Report) -> None:
    """Print the report on stderr."""
    log.info("\n".join(_wrapped(line) for line in _lines(report)))


def to_json(report: Report) -> Json:
    return {
        "status": report.ending.status,
        "warm": report.is_warm,
        "caches": [
            {
                "name": usage.adapter.name,
                "seeded": usage.seeded,
                "served": usage.served,
                "added": usage.added,
                "moved_to": list(map(str, usage.moved_to)),
                "hits": usage.hits,
                "differences": usage.differences,
            }
            for usage in report.caches
        ],
        "modules": [event._asdict() for event in report.modules],
        "unused": dict(report.unused),
        "work": [item._asdict() for item in report.work],
        "unseen": report.unseen,
        "turned_off": dict(report.turned_off),
    }


def not_warm_error(report: Report, argv: Sequence[str], settings: Settings) -> MissError:
    """Return the error of --require-warm, with the commands that would make the start warm."""
    uncovered = [item.tool for item in report.work if not item.covered]
    uncovered += (event.name for event in report.modules if event.outcome == "not covered")
    missed = [event for event in report.modules if event.outcome == "missed"]
    if not report.was_observed:
        hint = "remove the cause that the report gives under `not seen`"
    elif report.turned_off:
        hint = f"give the engine what the report says that {some([*report.turned_off])} needs"
    elif uncovered:
        hint = (
            f"a recording cannot spare the work of {some(uncovered)}; do that work before the "
            "start, as when the image is built"
        )
    elif missed:
        hint = f"record again, or name {some([e.name for e in missed])} as a MODULE of `run`"
    elif TUNING_DECLINED in report.unused.values() and all(w.verb == "tuned" for w in report.work):
        hint = "add --shipped-tuning, to use the recording's tuning results"
    else:
        return MissError(_wrapped(_refusal(report), 7), _recording_hint(argv, settings))
    return MissError(_wrapped(_refusal(report), 7), _wrapped(hint, 6))


def _refusal(report: Report) -> str:
    return f"the start was not warm: {some(report.cold) or UNOBSERVED}"


def _recording_hint(argv: Sequence[str], settings: Settings) -> str:
    """Return two commands to paste. A command that is long or holds a secret is not repeated."""
    words = list(map(shlex.quote, argv))
    text = " ".join(words)
    known = secrets.in_environment(os.environ) | secrets.in_words(argv)
    is_long = len(text) > _LONGEST_COMMAND or max(map(len, words)) > _WIDTH - 10
    if is_long or not text.isprintable() or any(secret in text for secret in known):
        words = ["COMMAND"]
    needed = {"LOCK": ""} if settings.lock else {}  # under these two, nothing can be compiled
    needed |= {"ON_MISS": "wait"} if settings.on_miss == "error" else {}
    needed |= {"ARCH": ",".join(map(str, settings.arch))} if settings.arch else {}
    variables = [
        f"KERNELPKG_{name}={value}"
        for name, value in needed.items()
        if name != "ARCH" or not os.environ.get("KERNELPKG_ARCH")
    ]
    commands = ("record -o recorded --", "run ./recorded --shipped-tuning --")
    lines = (_continued([*variables, f"kernelpkg {command}", *words]) for command in commands)
    return "\n".join(["record this start, and then run from the recording:", *lines])


def _continued(words: Sequence[str]) -> str:
    """Join words into shell lines that fit the width."""
    lines = [" "]
    for word in words:
        if len(lines[-1]) + len(word) + 3 > _WIDTH:
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {word}"
    return "\n".join(lines)


def _lines(report: Report) -> Iterator[str]:
    yield report.verdict
    for usage in report.caches:
        yield from _cache_lines(usage, report)
    names = {usage.adapter.name for usage in report.caches}
    for tool in dict.fromkeys(item.tool for item in report.work if item.tool not in names):
        yield f"  {tool}: not covered"
        yield from _work_lines([item for item in report.work if item.tool == tool])
    served = Counter(event.reason for event in report.modules if event.outcome == "served")
    yield from (f"  {_counted(n, 'module')} served {why}".rstrip() for why, n in served.items())
    unused = dict(report.unused)
    for event in report.modules:
        if event.outcome != "served":
            seconds = f" in {event.seconds:.1f} s" if event.seconds else ""
            lacked = unused.pop(event.name, "") if event.outcome == "compiled" else ""
            reasons = "; ".join(filter(None, (event.reason, lacked)))
            yield f"  {event.name}: {event.outcome}{seconds}" + (reasons and f" ({reasons})")
    yield from (f"  {tool}: {reason}" for tool, reason in report.turned_off.items())
    yield from (f"  {name}: not used: {reason}" for name, reason in unused.items())
    yield from (f"  not seen: {text}" for text in report.unseen)


def _cache_lines(usage: Usage, report: Report) -> Iterator[str]:
    adapter = usage.adapter
    counts = [f"{usage.seeded} seeded"]
    counts += [f"{usage.served} served"] * (usage.served is not None)
    counts += [f"{len(usage.added)} {adapter.verb}"]
    counts += [_counted(usage.hits, "hit")] if usage.hits else []
    yield f"  {adapter.name}: {', '.join(counts) if adapter.files else 'not covered'}"
    yield from (f"    {difference}" for difference in usage.differences[:_MOST_LINES])
    yield from _work_lines([item for item in report.work if item.tool == adapter.name])
    if report.ending.failed and usage.unlike_bundle and not adapter.is_tuning:
        yield "    these were there already and differ from the recording; one may be damaged:"
        yield from (
            f"      {path.name} in {path.parent}" for path in usage.unlike_bundle[:_MOST_LINES]
        )


def _work_lines(work: Sequence[Work]) -> Iterator[str]:
    for item in work[:_MOST_LINES]:
        seconds = "" if item.seconds is None else f"{item.seconds:.1f} s"
        caller = f", started by {item.caller}" if item.caller else ""
        yield f"    {seconds:>8}  {item.verb} {item.what}{caller}"
    if rest := work[_MOST_LINES:]:
        total = sum(item.seconds or 0 for item in rest)
        yield f"    {f'{total:.1f} s' if total else '':>8}  and {len(rest)} more"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _wrapped(line: str, prefix: int = 0) -> str:
    """Fold a line to the width, less `prefix` columns that are printed before it."""
    line = plain(line)
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    return textwrap.fill(line, _WIDTH - prefix, subsequent_indent=indent, break_on_hyphens=False)
