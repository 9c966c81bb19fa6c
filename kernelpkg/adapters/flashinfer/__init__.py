"""Serving an unmodified FlashInfer. Importing a module here imports neither it nor torch.

startup/, imports              wait, in every process, for FlashInfer to be imported
installed                      its workspace, and the arch and CUDA version that it sees
describe, commands, folders    one of its specs as a manifest
names, provider                the names `flashinfer/...`
hook, serve                    its loader, answered from the cache
journal, bypasses              what `record` and `run` learn from their child processes
"""

from kernelpkg.model.host import Target
from kernelpkg.sources.find import register_provider
from kernelpkg.sources.local import Sources


def serve_flashinfer() -> None:
    """Make FlashInfer load its modules from kernelpkg, in this process and in its children.

    The same as KERNELPKG_FLASHINFER=1. Call it before or after importing FlashInfer.
    """
    from kernelpkg.adapters.flashinfer import hook  # `import kernelpkg` stays light

    hook.serve_here_and_in_children()


def _provide(name: str, target: Target) -> Sources:
    from kernelpkg.adapters.flashinfer.provider import provide

    return provide(name, target)


register_provider("flashinfer", _provide)
