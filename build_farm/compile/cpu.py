"""Find the instruction sets that flags such as -march let g++ use, beyond its CPU's baseline."""

import re
import shlex
from collections.abc import Iterable

from build_farm.compile.task_dir import TaskDir

_X86 = (
    "ssse3 sse4_1 sse4_2 sse4a popcnt avx avx2 fma fma4 xop f16c bmi2 movbe adx aes gfni vaes "
    "vpclmulqdq avx512f avx512cd avx512bw avx512dq avx512vl avx512er avx512pf avx512ifma "
    "avx512vbmi avx512_vbmi2 avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 "
    "avx512_vp2intersect avx_vnni amx_tile amx_int8 amx_bf16"
)
_ARM = "aes atomics crc32 frint sha2 sha3 sha512 sm3 sm4 sme sve sve2"
# From g++'s macro, in lower case and without underscores, to the name in /proc/cpuinfo.
_FLAGS = {
    **{name.replace("_", ""): name for name in _X86.split()},
    **{f"armfeature{name}": name for name in _ARM.split()},
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "sha": "sha_ni",
    "armfeaturedotprod": "asimddp",
    "armfeatureqrdmx": "asimdrdm",
    "armfeaturefp16vectorarithmetic": "asimdhp",
    "armfeaturebf16vectorarithmetic": "bf16",
    "armfeaturematmulint8": "i8mm",
    "armfeaturefp16scalararithmetic": "fphp",
    "armfeaturefp16fml": "asimdfhm",
    "armfeaturecomplex": "fcma",
    "armfeaturejcvt": "jscvt",
    "armfeaturercpc": "lrcpc",
    "armfeaturesve2bitperm": "svebitperm",
}


def cpu_flags(task_dir: TaskDir, words: Iterable[str]) -> tuple[str, ...]:
    """Return what a CPU needs to run code that g++ compiles with `words`. g++ itself is asked."""
    options = [word for word in words if re.match(r"-m(?!64$)|--machine[-=]", word)]
    if not options:
        return ()
    task_dir.run(f'"$CXX" {shlex.join(options)} -dM -E -x c++ /dev/null >macros')
    text = (task_dir.folder / "macros").read_text("latin-1")
    macros = re.findall(r"^#define __([A-Z0-9_]+) 1$", text, re.M)
    names = (macro.replace("_", "").lower() for macro in macros)
    return tuple(sorted({_FLAGS[name] for name in names if name in _FLAGS}))
