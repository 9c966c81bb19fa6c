"""Start the FlashInfer hook, as `kernelpkg.pth` does, and the observer of `record` and `run`."""

import importlib
import os
import sys

importlib.import_module("_kernelpkg_startup")
if os.environ.get("KERNELPKG_JOURNAL") and sys.hexversion >= 0x030900F0:  # any Python may start
    importlib.import_module("_kernelpkg.observer").start(os.environ["KERNELPKG_JOURNAL"])

# Python imports only one `sitecustomize`, so import the one that this file hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
