"""Link a library, on a machine that may lack a driver and unversioned names like libcudart.so."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm.compile import elf
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.inputs import InputTracker
from build_farm.compile.task_dir import TaskDir, expand, link_to
from kernelpkg.files import list_folder
from kernelpkg.model import refs
from kernelpkg.model.bundle import LIBRARY_NAME
from kernelpkg.model.identity import Inputs

_SYSTEM = ("/lib", "/usr/lib", "/usr/local/lib", f"/usr/{os.uname().machine}-")  # ld's defaults
_DRIVER_FUNCTION = re.compile(r"cu[A-Z]\w+")
_TRIED = re.compile(r"^attempt to open (.*) (failed|succeeded)$|^opened script file (.*)$", re.M)
_EMBEDDED = """\
.section .rodata
.balign 16
.globl {symbol}, {symbol}_end
.hidden {symbol}, {symbol}_end
{symbol}: .incbin "{file}"
{symbol}_end:
.section .note.GNU-stack,"",%progbits
"""


class Linked(NamedTuple):
    image: bytes
    inputs: Inputs


class Link(NamedTuple):
    objects: tuple[bytes, ...]
    flags: tuple[str, ...]
    embedded_cubins: Mapping[str, str]
    device_flags: tuple[str, ...]  # the archs, if relocatable device code must be linked first

    def run(self, task_dir: TaskDir) -> Linked:
        files = [f"{index}.o" for index in range(len(self.objects))]
        for name, image in zip(files, self.objects, strict=True):
            (task_dir.folder / name).write_bytes(image)
        libraries = _gather_libraries(task_dir)
        last = [f"-L{libraries}", "-lcudart"]
        if self.device_flags:
            words = [*self.device_flags, "-Xcompiler=-fPIC", "-Llibraries", *files]
            task_dir.run(f'"$NVCC" -ccbin "$CXX" -dlink --keep {shlex.join(words)} -o device.o')
            files.append("device.o")
            last.insert(1, "-lcudadevrt")
        tracker = InputTracker(task_dir)
        files += self._embed(task_dir, tracker)
        # Link without libcuda first. If the code calls the driver, link again with a stub of it.
        flags = [flag for flag in self.flags if flag != "-lcuda"]
        image = _link(tracker, files, flags, last)
        if called := list(filter(_DRIVER_FUNCTION.fullmatch, elf.read_library(image).undefined)):
            (task_dir.folder / "driver.c").write_text("".join(f"void {f}(){{}}\n" for f in called))
            task_dir.run('"$CXX" -x c -shared -fPIC -Wl,-soname,libcuda.so.1 driver.c -o driver.so')
            image = _link(tracker, files, flags, [*last, f"{task_dir.folder}/driver.so"])
        return Linked(image, tracker.inputs)

    def _embed(self, task_dir: TaskDir, tracker: InputTracker) -> Iterator[str]:
        """Yield an object file for each cubin, with the symbols of TVM_FFI_EMBED_CUBIN."""
        for index, (name, ref) in enumerate(sorted(self.embedded_cubins.items())):
            if not re.fullmatch(r"\w+", name, re.A):
                raise StepError(Failure("error", f"embedded_cubins: {name!r} is not a C name"))
            stem = f"embedded{index}"
            tracker.read(link_to(ref))
            (task_dir.folder / f"{stem}.cubin").symlink_to(link_to(ref))
            text = _EMBEDDED.format(symbol=f"__tvm_ffi__cubin_{name}", file=f"{stem}.cubin")
            (task_dir.folder / f"{stem}.s").write_text(text)
            task_dir.run(f'"$CXX" -c {stem}.s -o {stem}.o')
            yield f"{stem}.o"


def named_paths(flags: Iterable[str]) -> Iterator[str]:
    """Yield each part of `flags` that may be a path, as a ref."""
    for flag in flags:
        for word in re.split(r"[,=]", flag):
            word = re.sub(r"^-[LT]", "", word)  # noqa: PLW2901
            if word and not word.startswith("-"):
                yield refs.tidy(word.replace("${.}", "."))


def _gather_libraries(task_dir: TaskDir) -> Path:
    """Return a folder of symlinks in which `-lcublas` finds a wheel's libcublas.so.13."""
    (folder := task_dir.folder / "libraries").mkdir()
    for top in task_dir.toolchain.library_dirs:
        for name in list_folder(top):
            match = re.fullmatch(r"(lib(?:cu|nv|npp)[\w-]*\.(?:so|a))(?:\.\d+)?", name)
            for link in {match[0], match[1]} if match else ():
                if not os.path.lexists(folder / link):
                    (folder / link).symlink_to(f"{top}/{name}")
    return folder


def _link(tracker: InputTracker, files: list[str], flags: list[str], last: list[str]) -> bytes:
    """Link and return the library. Run in the module's folder, where relative paths start."""
    task_dir = tracker.task_dir
    here = f"{task_dir.folder}/"
    words = [
        *("-shared", "-fuse-ld=bfd", "-Wl,--as-needed", "-Wl,--verbose", "-Wl,-z,noexecstack"),
        *(here + name for name in files),
        *(re.sub(r"\$\{[.\w]+\}", lambda root: here + expand(root[0]), flag) for flag in flags),
        *last,
        *("-o", here + LIBRARY_NAME),
    ]
    for ref in named_paths(flags):
        if os.path.isfile(task_dir.locate(link_to(ref))):
            tracker.read(link_to(ref))
    try:
        task_dir.run(f'"$CXX" {shlex.join(words)} >{shlex.quote(here)}trace', f"{here}src")
    except StepError as error:
        _track_trace(task_dir, tracker)
        raise StepError(error.failure._replace(inputs=tracker.inputs)) from None
    _track_trace(task_dir, tracker)
    return (task_dir.folder / LIBRARY_NAME).read_bytes()


def _track_trace(task_dir: TaskDir, tracker: InputTracker) -> None:
    toolchain = task_dir.toolchain
    system = {*toolchain.library_dirs, *(toolchain.cxx.library_dirs if toolchain.cxx else ())}
    system = set(map(os.path.realpath, system))
    trace = os.fsdecode((task_dir.folder / "trace").read_bytes())
    for tried, result, script in set(_TRIED.findall(trace)):
        path = tried or script
        if path.startswith(f"{task_dir.folder}/"):
            path = path.removeprefix(f"{task_dir.folder}/")
        elif not path.startswith("/"):
            path = f"src/{path}"
        elif os.path.realpath(os.path.dirname(path)) in system or path.startswith(_SYSTEM):
            continue
        (tracker.missed if result == "failed" else tracker.read)(path)
