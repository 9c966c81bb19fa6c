"""Run as Python starts: import kernelpkg once FlashInfer is asked for, and not before."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


def _step_aside(reason: str) -> None:
    """Warn, or exit under strict settings, because this Python cannot import kernelpkg."""
    if os.path.isdir(journal := os.environ.get("KERNELPKG_JOURNAL", "")):
        with open(f"{journal}/unserved", "w") as file:
            file.write(reason)
    message = f"kernelpkg: {reason}\nhint: install kernelpkg beside FlashInfer"
    if os.environ.get("KERNELPKG_ON_MISS") == "error" or os.environ.get("KERNELPKG_LOCK"):
        raise SystemExit(message)
    print(message, file=sys.stderr)


class _Trigger:
    fired = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "flashinfer" or self.fired:
            return None
        self.fired = True
        try:
            from kernelpkg.adapters.flashinfer import hook
            from kernelpkg.settings import load_settings
            from kernelpkg.startup._kernelpkg import imports

            load_settings()  # it imports kernelpkg's dependencies, which may be missing too
        except ImportError as error:
            _step_aside(f"{sys.executable} cannot serve FlashInfer: {error}")
            return None
        hook.serve_all()
        return imports.FINDER.find_spec(name)


if os.environ.get("KERNELPKG_FLASHINFER", "").strip().lower() not in (
    "",
    "0",
    "false",
    "no",
    "off",
):
    sys.meta_path.insert(0, _Trigger())
