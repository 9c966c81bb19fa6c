"""Serve an unmodified FlashInfer. Importing a module here imports neither it nor torch."""

from kernelpkg.model.host import Target
from kernelpkg.sources.find import register_provider, register_set
from kernelpkg.sources.local import Sources


def serve_flashinfer() -> None:
    """Make FlashInfer load its modules from kernelpkg, in this process and in its children.

    The same as KERNELPKG_FLASHINFER=1. Call it before or after importing FlashInfer.
    """
    from kernelpkg.adapters.flashinfer import hook  # `import kernelpkg` stays light

    hook.serve_here_and_in_children()


def _provide(name: str, target: Target, cpu: str | None) -> Sources:
    from kernelpkg.adapters.flashinfer.provider import provide

    return provide(name, target, cpu)


def _provide_default(target: Target, cpu: str | None) -> dict[str, Sources]:
    from kernelpkg.adapters.flashinfer.provider import provide_default

    return provide_default(target, cpu)


register_provider("flashinfer", _provide)
register_set("flashinfer/default", _provide_default)
