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
    """Of the headers, the JIT's code and the top-level files. The rest are symbolic links.

    A hard link would change the original's ctime, which spoils another test's build.
    """
    source, target = install(version) / "flashinfer", folder / "flashinfer"
    (target / "data").mkdir(parents=True)
    for path in (*source.iterdir(), *source.glob("data/*")):
        name = str(path.relative_to(source))
        if name in ("jit", "data/include"):
            shutil.copytree(path, target / name)
        elif path.is_file():
            shutil.copy2(path, target / name)
        elif name not in ("data", "__pycache__"):
            (target / name).symlink_to(path)
    return folder


def rewrite(site, name, change):
    path = site / "flashinfer" / name
    text = path.read_text()
    assert change(text) != text
    path.write_text(change(text))
