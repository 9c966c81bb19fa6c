"""The `kernelpkg` command: a file per subcommand, imported only when it is used."""

import importlib
import logging
import signal
import sys
from typing import Any

import click

import kernelpkg
from kernelpkg.cli.output import print_error, print_json
from kernelpkg.errors import KernelpkgError

_SECTIONS = {
    "Get kernels": ("download-kernels", "prewarm", "run"),
    "Inspect": ("status", "explain", "list", "verify", "doctor"),
    "Build": ("init", "record", "build", "pack", "toolchain"),
    "Release": ("keygen", "lock", "diff", "yank", "mirror", "gc"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = [(name, self.get_command(ctx, name)) for name in names]
            with formatter.section(title):
                formatter.write_dl([(n, c.get_short_help_str(90)) for n, c in commands if c])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (KernelpkgError, OSError) as raised:
            error = raised if isinstance(raised, KernelpkgError) else KernelpkgError(str(raised))
            if ctx.meta.get("json"):
                print_json({"ok": False, "error": error.message, "hint": error.hint})
            print_error(error)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kernelpkg.__version__, message="kernelpkg %(version)s")
def cli() -> None:
    """Build GPU kernels once, and load exactly the right binary everywhere.

    \b
    Example:
      kernelpkg build topk --arch 9.0 --publish ./registry
      kernelpkg download-kernels topk --registry ./registry
    """


class _Stderr(logging.Handler):
    """Finds stderr anew for each line, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage().removeprefix("kernelpkg: "), file=sys.stderr)


def main() -> None:
    logger = logging.getLogger("kernelpkg")
    logger.addHandler(_Stderr())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(
        signal.SIGTERM, lambda number, _frame: sys.exit(128 + number)
    )  # so as to clean up
    cli(prog_name="kernelpkg")
