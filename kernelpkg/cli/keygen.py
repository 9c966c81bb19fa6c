from pathlib import Path

import click

from kernelpkg import log
from kernelpkg.cli import options
from kernelpkg.cli.output import finish
from kernelpkg.registry.keys import create_key
from kernelpkg.registry.trust import public_key


@click.command("keygen")
@click.argument("file", type=click.Path(path_type=Path))
@options.as_json
def command(file: Path, as_json: bool) -> None:
    """Write a new signing key to FILE, and print its public key.

    \b
    Example:
      export KERNELPKG_TRUSTED_KEYS=$(kernelpkg keygen release.key)
    """
    public = public_key(create_key(file))
    log.info(f"wrote {file}; keep it secret, and give the public key to clients")
    if not as_json:
        click.echo(public)
    finish({"public_key": public}, as_json)
