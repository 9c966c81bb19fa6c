"""Run as Python starts: import kernelpkg once FlashInfer is asked for, and not before."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _Trigger:
    fired = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "flashinfer" or self.fired:
            return None
        self.fired = True
        try:
            from kernelpkg.integrations.flashinfer import hook, imports
        except ImportError as error:
            message = f"kernelpkg: {sys.executable} cannot serve FlashInfer: {error}"
            if os.environ.get("KERNELPKG_ON_MISS") == "error" or os.environ.get("KERNELPKG_LOCK"):
                raise SystemExit(f"{message}\nhint: install kernelpkg beside FlashInfer") from None
            print(message, file=sys.stderr)
            return None
        hook.serve_all()
        return imports.WATCHER.find_spec(name)


if os.environ.get("KERNELPKG_FLASHINFER", "").strip().lower() not in (
    "",
    "0",
    "false",
    "no",
    "off",
):
    sys.meta_path.insert(0, _Trigger())
