"""`kernelpkg pack`"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import click

from build_farm.assemble import stage_files
from build_farm.publish import Publisher
from kernelpkg.cache.install import install
from kernelpkg.cache.labels import Labelled, write_label
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import FormatError, InputError
from kernelpkg.model import refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.elf import cubin_arch
from kernelpkg.model.host import Target
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.names import check_name, check_version
from kernelpkg.model.sizes import format_size
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import bind


@click.command("pack")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--name", required=True, help="The module's name.")
@click.option("--version", required=True, help="Its version label.")
@click.option("--publish", metavar="REGISTRY", help="Put the bundle here, and not in the cache.")
@options.key
@options.as_json
def command(
    folder: Path, name: str, version: str, publish: str | None, keys: tuple[str, ...], as_json: bool
) -> None:
    """Make a bundle of a folder of prebuilt cubins, split by arch.

    Each cubin's arch is read from the file, not from its name. A host downloads the cubins that
    it can run, and every file that is not a cubin.

    \b
    Example:
      kernelpkg pack ./cubins --name flashinfer-cubin --version 0.6.13 --publish ./registry
    """
    if keys and not publish:
        raise click.UsageError("--key needs --publish")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder", "name the folder that holds the cubins")
    settings = load_settings()
    cache = Cache(settings)
    manifest = Manifest(check_name(name), check_version(version), sources=(".",), kind="files")
    publisher = Publisher(publish, settings, keys) if publish else None
    sources = bind(manifest, {refs.OWN: str(folder)})
    if not sources.digests:
        raise InputError(f"{folder} is empty", "name the folder that holds the cubins")

    listing = publisher.find(sources, Target()) if publisher else None
    with scratch(cache) as work:
        staged = work / "bundle"
        bundle = stage_files(sources, Target(), staged, partial(_arch_of, folder, staged))
        if publisher is None:
            install(cache, staged, bundle)
            # This bundle has no manifest, so it can only be asked for by its label.
            write_label(cache, name, version, {bundle.digest: Labelled(bundle.key, None)})
        elif listing and listing.digest == bundle.digest:
            publisher.label(sources, listing)
        else:
            publisher.publish(staged, bundle, version)
    if publisher:
        publisher.finish()
    _report(bundle, version, as_json)


def _arch_of(folder: Path, staged: Path, file: Path) -> Arch | None:
    """Return the arch of a file in `staged`, the copy of `folder`, or None if it is no cubin."""
    with file.open("rb") as reader:
        if file.suffix != ".cubin" and reader.read(4) != b"\x7fELF":
            return None
    try:
        return cubin_arch(file.read_bytes())
    except FormatError as error:
        if file.suffix != ".cubin":
            return None
        original = folder / file.relative_to(staged)
        raise InputError(f"{original} is {error.message}", "replace or remove it") from None


def _report(bundle: Bundle, version: str, as_json: bool) -> None:
    sizes = defaultdict(list)
    for file in bundle.files.values():
        sizes[str(file.arch or "any")].append(file.size)
    rows = [(arch, len(sizes[arch]), sum(sizes[arch])) for arch in sorted(sizes)]
    if not as_json:
        print_table(("arch", "files", "size"), ((a, n, format_size(size)) for a, n, size in rows))
    parts = [{"arch": arch, "files": count, "bytes": size} for arch, count, size in rows]
    finish(
        {"name": bundle.name, "version": version, "digest": bundle.digest, "parts": parts}, as_json
    )
