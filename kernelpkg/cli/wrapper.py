"""The command line of `record` and `run`, which ends with the user's own command."""

import click

from kernelpkg import log
from kernelpkg.capture import streams
from kernelpkg.cli.output import print_json
from kernelpkg.model.codec import Json


class Wrapper(click.Command):
    """A command whose parameter `argv` is all that follows `--`, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        streams.protect()
        split = args.index("--") if "--" in args else len(args)
        if not args[split + 1 :] and not {"-h", "--help"} & set(args):
            ctx.fail("Give the command to run after --, as in: -- python serve.py")
        rest = super().parse_args(ctx, args[:split])
        ctx.params["argv"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def try_to_print_json(document: Json) -> bool:
    """Print the result, or warn and return False. The command's status must still get through."""
    try:
        print_json(document)
    except OSError as error:
        log.warn(f"cannot write the result to stdout: {error.strerror}")
        return False
    return True
