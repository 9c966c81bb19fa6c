"""Real FlashInfer releases, and copies of them to patch."""

import os
import shutil
from pathlib import Path

from tests.support.packages import installed

OLD, CURRENT, NEW = VERSIONS = ("0.6.15.post1", "0.7.2", "0.7.8")
APP = Path(__file__).with_name("app")
HEADER = "data/include/flashinfer/fp4_layout.cuh"


def install(version):
    """A folder to put on PYTHONPATH. It is fetched once, and kept in the checkout."""
    return installed(f"flashinfer/{version}", "--no-deps", f"flashinfer-python=={version}")


def using(site, workspace, *more):
    """The variables of a machine that has the FlashInfer in `site`, and reaches no other host."""
    path = [site, APP, *more, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "FLASHINFER_WORKSPACE_BASE": workspace,
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_CUBINS_REPOSITORY": workspace / "no-cubins",
    }


def copy_of(version, folder):
    """Of hard links where it can be: change a file only with `rewrite`."""

    def link(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    def unneeded(parent, names):
        is_csrc = parent.endswith("/data/csrc")
        return [name for name in names if is_csrc and os.path.isdir(f"{parent}/{name}")]

    source = install(version) / "flashinfer"
    shutil.copytree(source, folder / "flashinfer", copy_function=link, ignore=unneeded)
    return folder


def rewrite(site, name, change):
    path = site / "flashinfer" / name
    text = path.read_text()
    assert change(text) != text
    path.unlink()
    path.write_text(change(text))
