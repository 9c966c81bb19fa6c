from collections.abc import Iterable
from typing import Any

import click

from kernelpkg.cache.entry import vendored_folders
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.cli import options
from kernelpkg.cli.output import finish
from kernelpkg.errors import MissError
from kernelpkg.model.codec import Json
from kernelpkg.model.resolve import Verdict
from kernelpkg.registry.download import Downloader
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Wanted, read_pins
from kernelpkg.supply.apps import wants_of
from kernelpkg.supply.status import ModuleStatus
from kernelpkg.text import plain


@click.command("explain")
@click.argument("module", shell_complete=options.complete_module)
@options.host_and_sources
@options.as_json
def command(module: str, as_json: bool, **flags: Any) -> None:
    """Show why each bundle is taken or rejected. Changes nothing.

    \b
    Example:
      kernelpkg explain flashinfer/topk --arch 10.3
    """
    settings = load_settings(**flags)
    statuses = wants_of([module], settings)
    explanations = [_explain(status, settings) for status in statuses]
    if not as_json:
        blocks = (_lines(item, s.wanted) for item, s in zip(explanations, statuses, strict=True))
        click.echo(plain("\n\n".join(map("\n".join, blocks))))
    finish({"modules": explanations}, as_json)


def _explain(status: ModuleStatus, settings: Settings) -> Json:
    wanted, host = status.wanted, status.host
    cache, pins = Cache(settings), read_pins(settings.lock)
    downloader = Downloader(cache, settings, pins, remember=False)
    try:
        answers = list(downloader.ask(wanted, host))
        cached = look_up(cache, wanted, host, pins, lambda: downloader.yanks(wanted))
        carried = set(map(str, vendored_folders(wanted.sources)))
        own = [verdict for verdict in cached.trace if verdict.candidate.where in carried]
        places = [_place("vendored", own)] if own else []
        places.append(_place("cache", (verdict for verdict in cached.trace if verdict not in own)))
        remote = [_place(answer.url, answer.trace, answer.error) for answer in answers]
        if wanted.is_newest:
            _take_only_first([*remote, *places])
        places += remote
    except MissError as error:
        places = [_place(str(settings.lock), (), error)]
    return {
        "name": wanted.name,
        "version": wanted.version,
        "key": wanted.sources and wanted.sources.key,
        "host": str(host),
        "places": places,
    }


def _place(name: str, trace: Iterable[Verdict], error: Exception | None = None) -> Json:
    candidates = [
        {
            "digest": candidate.digest,
            "target": candidate.target,
            "where": candidate.where,
            "taken": reason is None,
            "reason": reason,
        }
        | ({"version": candidate.version} if candidate.version else {})
        for candidate, reason in trace
    ]
    return {"place": name, "error": error and str(error), "candidates": candidates}


def _take_only_first(places: Iterable[Json]) -> None:
    """Reject each version of an APP that fits, if an earlier place gives another."""
    taken = [(p["place"], c) for p in places for c in p["candidates"] if c["taken"]]
    for _, candidate in taken[1:]:
        place, first = taken[0]
        if candidate["digest"] != first["digest"]:
            candidate.update(taken=False, reason=f"the version at {place} comes first")


def _lines(item: Json, wanted: Wanted) -> Iterable[str]:
    yield f"{item['name']}{'' if wanted.is_newest else '=='}{item['version']} on {item['host']}"
    if item["key"]:
        yield f"recipe key {item['key']}"
    for place in item["places"]:
        yield f"{place['place']}:"
        for candidate in place["candidates"]:
            verdict = "taken" if candidate["taken"] else f"rejected: {candidate['reason']}"
            version = f"version {candidate['version']:<4} " if "version" in candidate else ""
            yield f"  {version}{candidate['target']!s:<15} {candidate['digest'][:12]}  {verdict}"
        if not place["candidates"]:
            yield f"  {place['error'] or 'no bundle of this module'}".replace("\n", "\n  ")
    if not any(c["taken"] for place in item["places"] for c in place["candidates"]):
        yield "nothing fits" + (f"; `{wanted.command('prewarm')}` builds it" if item["key"] else "")
