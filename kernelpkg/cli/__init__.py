"""The `kernelpkg` command: a file per subcommand, imported only when it is used."""

import atexit
import importlib
import io
import logging
import signal
import sys
from contextlib import suppress
from gc import freeze, set_threshold  # the name `gc` is a subcommand's
from typing import Any

import click

import kernelpkg
from kernelpkg import log
from kernelpkg.cli.output import print_error, print_json
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.user_toml import suggest
from kernelpkg.settings import misspelt_variables
from kernelpkg.text import plain, without_credentials

_SECTIONS = {
    "Get kernels": ("download-kernels", "prewarm", "run"),
    "Inspect": ("status", "explain", "list", "verify", "doctor"),
    "Build": ("init", "record", "build", "pack", "toolchain"),
    "Release": ("keygen", "lock", "diff", "yank", "mirror", "prune", "gc"),
}


def _set_level(_ctx: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        level = logging.WARNING if option.name == "quiet" else logging.DEBUG
        logging.getLogger("kernelpkg").setLevel(level)


_VERBOSITY = [
    click.Option(flags.split(), is_flag=True, expose_value=False, callback=_set_level, help=text)
    for flags, text in (
        ("-q --quiet", "Print only results, warnings and errors."),
        ("-v --verbose", "Also show each request, and why each bundle is taken or rejected."),
    )
]


def _with_verbosity(command: click.Command) -> click.Command:
    command.params += [option for option in _VERBOSITY if option not in command.params]
    for subcommand in getattr(command, "commands", {}).values():
        _with_verbosity(subcommand)
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            if not ctx.resilient_parsing and (hint := suggest(cmd_name, names)):
                ctx.fail(f"No such command {cmd_name!r}; {hint}")
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
        return _with_verbosity(module.command)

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
        except click.UsageError as misuse:  # it may quote an argument
            if (shown := plain(without_credentials(misuse.message))) == misuse.message:
                raise
            raise click.UsageError(shown, misuse.ctx) from None
        except (KernelpkgError, OSError) as raised:
            error = raised if isinstance(raised, KernelpkgError) else KernelpkgError(str(raised))
            if ctx.meta.get("json"):
                print_json({"ok": False, "error": error.message, "hint": error.hint})
            print_error(error)
            ctx.exit(1)


@_with_verbosity
@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kernelpkg.__version__, message="kernelpkg %(version)s")
def cli() -> None:
    """Build GPU kernels once, and load exactly the right binary everywhere.

    \b
    Example:
      kernelpkg build topk --arch 9.0 --publish ./registry
      kernelpkg download-kernels topk --registry ./registry
    """
    for warning in misspelt_variables():
        log.warn(warning)


class _Stderr(logging.Handler):
    """Prints to the current `sys.stderr`, which a progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if sys.stderr:  # or `print` would choose stdout
            with suppress(OSError):  # a message that is lost must not stop the work
                print(prefix + record.getMessage().removeprefix("kernelpkg: "), file=sys.stderr)


def main() -> None:
    # Garbage collection, during imports and at exit, would be a quarter of a short command's time.
    set_threshold(50_000)
    atexit.register(freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("kernelpkg")
    logger.addHandler(_Stderr())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # exit, so that clean-up runs
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli(prog_name="kernelpkg")
