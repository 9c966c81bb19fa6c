"""Linking a library on a machine that may have no driver, and only versioned sonames."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm import elf
from build_farm.compile.bench import Bench, expand, link_to
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.reads import Reads
from kernelpkg.files import list_folder
from kernelpkg.model import refs
from kernelpkg.model.bundle import LIBRARY_NAME
from kernelpkg.model.identity import Inputs

_SYSTEM = ("/lib", "/usr/lib", "/usr/local/lib", f"/usr/{os.uname().machine}-")  # ld knows these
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

    def run(self, bench: Bench) -> Linked:
        files = [f"{index}.o" for index in range(len(self.objects))]
        for name, image in zip(files, self.objects, strict=True):
            (bench.folder / name).write_bytes(image)
        libraries = _gather_libraries(bench)
        last = [f"-L{libraries}", "-lcudart"]
        if self.device_flags:
            words = [*self.device_flags, "-Xcompiler=-fPIC", "-Llibraries", *files]
            bench.run(f'"$NVCC" -ccbin "$CXX" -dlink --keep {shlex.join(words)} -o device.o')
            files.append("device.o")
            last.insert(1, "-lcudadevrt")
        reads = Reads(bench)
        files += self._embed(bench, reads)
        # The driver's functions are left undefined at first, to learn whether any is called.
        flags = [flag for flag in self.flags if flag != "-lcuda"]
        image = _link(bench, reads, files, flags, last)
        if called := list(filter(_DRIVER_FUNCTION.fullmatch, elf.read_library(image).undefined)):
            (bench.folder / "driver.c").write_text("".join(f"void {f}(){{}}\n" for f in called))
            bench.run('"$CXX" -x c -shared -fPIC -Wl,-soname,libcuda.so.1 driver.c -o driver.so')
            image = _link(bench, reads, files, flags, [*last, f"{bench.folder}/driver.so"])
        return Linked(image, reads.inputs)

    def _embed(self, bench: Bench, reads: Reads) -> Iterator[str]:
        """Give each cubin the symbols that tvm-ffi's TVM_FFI_EMBED_CUBIN declares."""
        for index, (name, ref) in enumerate(sorted(self.embedded_cubins.items())):
            if not re.fullmatch(r"\w+", name, re.A):
                raise StepError(Failure("error", f"embedded_cubins: {name!r} is not a C name"))
            stem = f"embedded{index}"
            reads.read(link_to(ref))
            (bench.folder / f"{stem}.cubin").symlink_to(link_to(ref))
            text = _EMBEDDED.format(symbol=f"__tvm_ffi__cubin_{name}", file=f"{stem}.cubin")
            (bench.folder / f"{stem}.s").write_text(text)
            bench.run(f'"$CXX" -c {stem}.s -o {stem}.o')
            yield f"{stem}.o"


def named_paths(flags: tuple[str, ...]) -> Iterator[str]:
    """Each part of the link flags that may be a ref."""
    for flag in flags:
        for word in re.split(r"[,=]", flag):
            word = re.sub(r"^-[LT]", "", word)  # noqa: PLW2901
            if word and not word.startswith("-"):
                yield refs.tidy(word.replace("${.}", "."))


def _gather_libraries(bench: Bench) -> Path:
    """A folder in which `-lcublas` finds libcublas.so.13, as a wheel names it."""
    (folder := bench.folder / "libraries").mkdir()
    for top in bench.toolchain.library_dirs:
        for name in list_folder(top):
            match = re.fullmatch(r"(lib(?:cu|nv|npp)[\w-]*\.(?:so|a))(?:\.\d+)?", name)
            for link in {match[0], match[1]} if match else ():
                if not os.path.lexists(folder / link):
                    (folder / link).symlink_to(f"{top}/{name}")
    return folder


def _link(bench: Bench, reads: Reads, files: list[str], flags: list[str], last: list[str]) -> bytes:
    """Link in the module's folder, which is where relative paths in its flags start."""
    here = f"{bench.folder}/"
    words = [
        *("-shared", "-fuse-ld=bfd", "-Wl,--as-needed", "-Wl,--verbose", "-Wl,-z,noexecstack"),
        *(here + name for name in files),
        *(re.sub(r"\$\{[.\w]+\}", lambda root: here + expand(root[0]), flag) for flag in flags),
        *last,
        *("-o", here + LIBRARY_NAME),
    ]
    for ref in named_paths(tuple(flags)):
        if os.path.isfile(bench.locate(link_to(ref))):
            reads.read(link_to(ref))
    try:
        bench.run(f'"$CXX" {shlex.join(words)} >{shlex.quote(here)}trace', f"{here}src")
    except StepError as error:
        _note_tried(bench, reads)
        raise StepError(error.failure._replace(inputs=reads.inputs)) from None
    _note_tried(bench, reads)
    return (bench.folder / LIBRARY_NAME).read_bytes()


def _note_tried(bench: Bench, reads: Reads) -> None:
    toolchain = bench.toolchain
    system = {*toolchain.library_dirs, *(toolchain.cxx.library_dirs if toolchain.cxx else ())}
    system = set(map(os.path.realpath, system))
    trace = os.fsdecode((bench.folder / "trace").read_bytes())
    for tried, result, script in set(_TRIED.findall(trace)):
        path = tried or script
        if path.startswith(f"{bench.folder}/"):
            path = path.removeprefix(f"{bench.folder}/")
        elif not path.startswith("/"):
            path = f"src/{path}"
        elif os.path.realpath(os.path.dirname(path)) in system or path.startswith(_SYSTEM):
            continue
        (reads.missed if result == "failed" else reads.read)(path)
