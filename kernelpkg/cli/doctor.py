import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import click

import kernelpkg
from build_farm.toolchains.find import survey
from kernelpkg.cache.layers import Cache, walk_entries
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import HostError, KernelpkgError
from kernelpkg.host import facts
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.host import Host
from kernelpkg.model.sizes import format_size
from kernelpkg.registry import open_registry
from kernelpkg.settings import Settings, config_file, load_settings
from kernelpkg.sources.find import read_pins

_PACKAGES = ("torch", "cuda-bindings", "apache-tvm-ffi", "flashinfer-python", "triton")


class Finding(NamedTuple):
    """A row of the report. A "warning" is a limit of this machine, an "error" a broken setting."""

    topic: str
    detail: str
    status: str = "ok"
    hint: str = ""


@click.command("doctor")
@options.registry
@options.as_json
def command(registry: options.Many, as_json: bool) -> None:
    """Check this machine: GPUs, compilers, cache and registries.

    \b
    Example:
      kernelpkg doctor
    """
    settings = load_settings(registry=registry)
    cache = Cache(settings)
    findings = [Finding("kernelpkg", kernelpkg.__version__)]
    findings.append(Finding("settings", str(config_file() or "no kernelpkg.toml")))
    try:
        hosts = find_hosts(settings)
        findings += (Finding("gpu", f"{h.fact('gpu') or 'declared'}: {h}") for h in hosts)
    except HostError as error:
        hosts = []
        findings.append(Finding("gpu", error.message, "warning", error.hint))
    findings += [*_software(), *_compilers(cache, hosts), *_layers(cache), *_sources(settings)]
    print_table(("topic", "status", "detail"), ((f.topic, f.status, _detail(f)) for f in findings))
    errors = [KernelpkgError(f.detail, f.hint) for f in findings if f.status == "error"]
    finish({"findings": [finding._asdict() for finding in findings]}, as_json, errors)


def _detail(finding: Finding) -> str:
    if finding.status == "error":
        return "see below"
    return f"{finding.detail}; {finding.hint}" if finding.hint else finding.detail


def _software() -> Iterator[Finding]:
    system = ("cpu", "python", "glibc", "glibcxx")
    yield Finding("system", ", ".join(f"{name} {facts.lookup(name) or 'none'}" for name in system))
    versions = ((name, facts.package_version(name)) for name in _PACKAGES)
    yield Finding("packages", ", ".join(f"{name} {found}" for name, found in versions if found))


def _compilers(cache: Cache, hosts: list[Host]) -> Iterator[Finding]:
    verdicts = survey(cache, hosts[0] if hosts else None)
    for toolchain, reason in verdicts:
        detail = f"{toolchain} at {toolchain.path} ({toolchain.origin})"
        yield Finding("compiler", f"{detail}: {reason or 'chosen'}", "unused" if reason else "ok")
    if all(reason for _, reason in verdicts):
        hint = "to build here, run `kernelpkg toolchain install 13.0`"
        yield Finding("compiler", "none is usable, so only downloads work", "warning", hint)


def _layers(cache: Cache) -> Iterator[Finding]:
    try:
        writable = cache.writable
    except HostError as error:
        yield Finding("cache", error.message, "warning", error.hint)
        writable = None
    for layer in cache.layers:
        if not layer.is_dir():
            yield Finding("cache", f"{layer} is not a folder", "warning", "check the path")
            continue
        room = f"{format_size(shutil.disk_usage(layer).free)} free"
        count = sum(1 for _ in walk_entries(layer))
        detail = f"{layer}: {count} bundles, {room if layer == writable else 'read-only'}"
        if os.statvfs(layer).f_flag & os.ST_NOEXEC:
            yield Finding("cache", detail, "warning", "no library loads from this noexec mount")
        else:
            yield Finding("cache", detail)


def _sources(settings: Settings) -> Iterator[Finding]:
    """Check the lock file and each registry."""
    try:
        if (pins := read_pins(settings.lock)) is not None:
            yield Finding("lock", f"{settings.lock}: {len(pins)} bundles")
    except KernelpkgError as error:
        yield Finding("lock", error.message, "error", error.hint)
    for url in settings.registry:
        try:
            registry = open_registry(url, settings)
            if registry.store.remote and settings.offline:
                yield Finding("registry", f"{registry.url}: offline", "unused")
                continue
            names = registry.names()
            if names and (envelope := registry.envelope(names[0])):
                registry.is_vouched(envelope, locked=settings.lock is not None)
            verdict = ("ok", "") if names else ("warning", "check the URL")
            yield Finding("registry", f"{registry.url}: {len(names)} modules", *verdict)
        except KernelpkgError as error:
            yield Finding("registry", error.message, "error", error.hint)
