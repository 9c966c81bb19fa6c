"""Run NVRTC in a process of its own, so that it can be measured and killed.

    nvrtc_process.py LIBRARY             prints the version and the archs
    nvrtc_process.py LIBRARY OPTION...   compiles the file `unit` to code.cubin and code.ptx

It instantiates the kernel on each line of the file `functions`, and writes their `symbols`.

It imports only the standard library, and so starts in milliseconds.
"""

import ctypes
import glob
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


def load(path: str) -> ctypes.CDLL:
    """Load NVRTC, after its builtins library, which in a wheel is on no search path."""
    folder = glob.escape(os.path.dirname(os.path.realpath(path)))
    for builtins in glob.glob(f"{folder}/libnvrtc-builtins.so.{path.rpartition('.')[2]}.*"):
        ctypes.CDLL(builtins)
    return ctypes.CDLL(path)


def describe(nvrtc: ctypes.CDLL) -> None:
    count = c_int()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    numbers = (c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(numbers)
    for number in numbers:
        for suffix in ("", "a", "f"):
            # NVRTC lists no suffixes. It supports one if it gets as far as the #error.
            options = [f"-arch=sm_{number}{suffix}"]
            if not suffix or b"#error" in compile_text(nvrtc, "#error", options)[1]:
                print(f"'sm_{number}{suffix}'")
    program, _ = compile_text(nvrtc, "", [])
    ptx = fetch(nvrtc, program, "PTX").decode()
    print("version", ptx.partition(", V")[2].partition("\n")[0])


def compile_text(
    nvrtc: ctypes.CDLL, text: str, options: list[str], functions: tuple[bytes, ...] = ()
) -> tuple[c_void_p | None, bytes]:
    """Return the program, or None if it does not compile, and the compiler's messages."""
    program = c_void_p()
    nvrtc.nvrtcCreateProgram(byref(program), os.fsencode(text), b"unit.cu", 0, None, None)
    for function in functions:
        nvrtc.nvrtcAddNameExpression(program, function)
    words = (c_char_p * len(options))(*map(os.fsencode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    log = fetch(nvrtc, program, "ProgramLog").rstrip(b"\0")
    if status and not log:
        nvrtc.nvrtcGetErrorString.restype = c_char_p
        log = nvrtc.nvrtcGetErrorString(status).replace(b"_", b" ")
    return None if status else program, log


def fetch(nvrtc: ctypes.CDLL, program: c_void_p | None, what: str) -> bytes:
    size = c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    return buffer.raw


def main(library: str, *options: str) -> int:
    nvrtc = load(library)
    if not options:
        describe(nvrtc)
        return 0
    with open("unit", "rb") as unit, open("functions", "rb") as lines:
        source, functions = os.fsdecode(unit.read()), tuple(lines.read().splitlines())
    program, log = compile_text(nvrtc, source, list(options), functions)
    if program is None and b'int64_t" (declared at' in log:  # see nvrtc_prelude.h
        again = [*options, "-DKERNELPKG_INT64=long long", "--diag-suppress=47"]  # redefined macros
        program, log = compile_text(nvrtc, source, again, functions)
    sys.stdout.buffer.write(log)
    if program is None:
        return 1
    for what in ("CUBIN", "PTX"):
        with open(f"code.{what.lower()}", "wb") as file:
            file.write(fetch(nvrtc, program, what))
    with open("symbols", "wb") as file:
        for function in functions:
            nvrtc.nvrtcGetLoweredName(program, function, byref(symbol := c_char_p()))
            file.write((symbol.value or b"?") + b"\n")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (OSError, AttributeError) as error:
        sys.exit(str(error))
