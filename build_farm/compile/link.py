"""Link a library, on a machine that may lack a driver and unversioned names like libcudart.so."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from build_farm.compile.cpu import cpu_flags
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.observed import Observed, require_seen
from build_farm.compile.task_dir import LIST_SEARCH, TaskDir, expand, link_to
from kernelpkg.files import list_folder
from kernelpkg.model import elf
from kernelpkg.model.bundle import LIBRARY_NAME
from kernelpkg.model.identity import Inputs

_DRIVER_FUNCTION = re.compile(r"cu[A-Z]\w+")
# Runs each of g++'s programs with -rpath changed to -rpath-link, which the library does not record.
# It has no comma, since g++ splits the option there.
_WITHOUT_RPATH = (
    "/bin/sh,-c,for word; do shift; case $word in -rpath|--rpath|-rpath=*|--rpath=*) "
    'word=-rpath-link${word#*-rpath};; esac; set -- "$@" "$word"; done; exec "$@",sh'
)
# Before glibc 2.34 these were libraries of their own. `-lgcc` comes before the host's libgcc_s.
_PORTABLE = ("-lpthread", "-ldl", "-lrt", "-lgcc")
# No other library may use this copy of libstdc++, nor replace a function that works with it.
_OWN_LIBSTDCXX = (
    "-static-libstdc++",
    "-Wl,--exclude-libs,libstdc++.a",
    "-Wl,-Bsymbolic-functions",
)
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
    cpu_flags: tuple[str, ...]


class Link(NamedTuple):
    objects: tuple[bytes, ...]
    flags: tuple[str, ...]
    embedded_cubins: Mapping[str, str]
    device_flags: tuple[str, ...]  # the archs, if relocatable device code must be linked first

    def run(self, task_dir: TaskDir) -> Linked:
        observed = Observed(task_dir, self.flags)
        try:
            image = self._image(task_dir)
        except StepError as error:
            raise StepError(error.failure._replace(inputs=observed.collect())) from None
        require_seen(task_dir, "ld")
        compiles = any(item.tool.startswith("cc1") for item in task_dir.opened)
        inputs = observed.collect()
        return Linked(image, inputs, cpu_flags(task_dir, self.flags) if compiles else ())

    def _image(self, task_dir: TaskDir) -> bytes:
        files = [f"{index}.o" for index in range(len(self.objects))]
        for name, image in zip(files, self.objects, strict=True):
            (task_dir.folder / name).write_bytes(image)
        libraries = _gather_libraries(task_dir)
        last = [f"-L{libraries}", "-lcudart"]
        if self.device_flags:
            words = [*task_dir.toolchain.nvcc_flags, *self.device_flags, "-Xcompiler=-fPIC"]
            words += "-Llibraries", *files
            task_dir.run(f'"$NVCC" -ccbin "$CXX" -dlink --keep {shlex.join(words)} -o device.o')
            files.append("device.o")
            last.insert(1, "-lcudadevrt")
        files += self._embed(task_dir)
        # Link without libcuda first. If the code calls the driver, link again with a stub of it.
        flags = [flag for flag in self.flags if flag != "-lcuda"]
        own = self._own_libstdcxx() if task_dir.toolchain.is_portable else []
        last += _PORTABLE if own else ()
        image = _link(task_dir, files, flags, last + own)
        if own and _calls_cxx(elf.read_library(image)):
            image = _link(task_dir, files, flags, last)
        else:
            last += own
        if elf.read_library(image).rpath:  # conda's g++ adds its own folder to all that it links
            last = [*last, "-wrapper", _WITHOUT_RPATH]
            image = _link(task_dir, files, flags, last)
        if called := list(filter(_DRIVER_FUNCTION.fullmatch, elf.read_library(image).undefined)):
            (task_dir.folder / "driver.c").write_text("".join(f"void {f}(){{}}\n" for f in called))
            task_dir.run('"$CXX" -x c -shared -fPIC -Wl,-soname,libcuda.so.1 driver.c -o driver.so')
            image = _link(task_dir, files, flags, [*last, f"{task_dir.folder}/driver.so"])
        return image

    def _own_libstdcxx(self) -> list[str]:
        """Return the flags that link libstdc++ in, without its debugging information if we may."""
        has_debug_info = any(b".debug_info" in image for image in self.objects)
        return [*_OWN_LIBSTDCXX, *([] if has_debug_info else ["-Wl,--strip-debug"])]

    def _embed(self, task_dir: TaskDir) -> Iterator[str]:
        """Yield an object file for each cubin, with the symbols of TVM_FFI_EMBED_CUBIN."""
        for index, (name, ref) in enumerate(sorted(self.embedded_cubins.items())):
            if not re.fullmatch(r"\w+", name, re.A):
                raise StepError(Failure("error", f"embedded_cubins: {name!r} is not a C name"))
            stem = f"embedded{index}"
            file = "".join(f"\\{byte:03o}" for byte in os.fsencode(link_to(ref)))
            text = _EMBEDDED.format(symbol=f"__tvm_ffi__cubin_{name}", file=file)
            (task_dir.folder / f"{stem}.s").write_text(text)
            task_dir.run(f'"$CXX" -c {stem}.s -o {stem}.o')
            yield f"{stem}.o"


def _calls_cxx(library: elf.Library) -> bool:
    """Return True if it calls another library's C++ functions, and so must share a libstdc++."""
    names = chain(library.unversioned, *library.taken.values())
    return any(name.startswith("_Z") for name in names)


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


def _link(task_dir: TaskDir, files: list[str], flags: list[str], last: list[str]) -> bytes:
    """Link and return the library. Run in the module's folder, where relative paths start."""
    here = f"{task_dir.folder}/"
    words = [
        *("-shared", "-fuse-ld=bfd", "-Wl,--as-needed", "-Wl,-z,noexecstack", LIST_SEARCH),
        *(here + name for name in files),
        *(re.sub(r"\$\{[.\w]+\}", lambda root: here + expand(root[0]), flag) for flag in flags),
        *last,
        *("-o", here + LIBRARY_NAME),
    ]
    task_dir.run(f'"$CXX" {shlex.join(words)} >/dev/null', "src")
    return (task_dir.folder / LIBRARY_NAME).read_bytes()
