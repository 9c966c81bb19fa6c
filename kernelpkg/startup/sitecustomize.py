"""Does the work of `kernelpkg.pth` where none is installed, if this folder is on PYTHONPATH."""

import importlib
import os
import sys

importlib.import_module("_kernelpkg_startup")
if os.environ.get("KERNELPKG_JOURNAL"):
    importlib.import_module("_kernelpkg_variables")

# Python imports one `sitecustomize`, so make way for any other.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
