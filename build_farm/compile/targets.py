"""Which arch a module is built for, and which flags cannot go with it. No I/O."""

import re
from collections.abc import Iterator, Sequence

from kernelpkg.errors import InputError
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.manifest import Manifest

_ARCH_FLAG = re.compile(
    r"(-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code)(?:=(.*))?"
)
_TO_GXX = re.compile(r"-Xcompiler|-Xpreprocessor|--compiler-options|-Wp")
_TO_OTHERS = re.compile(r"-X\w+|--\w+-options|-[DU]")
_REFUSED = {
    r"-m(arch|tune|cpu)=native": "depends on the machine that builds; name a CPU",
    r"-ccbin|--compiler-bindir|-B.*|-specs|-fuse-ld|--sysroot|-isysroot|-fplugin|-noprof": (
        "replaces a part of the toolchain; choose one with CUDA_HOME and CXX"
    ),
    r"-o|--output-file|-odir|--output-directory|-keep(-dir)?|--keep(-dir)?|-objtemp|-c|-E|-S|-P"
    r"|-M(M|D|MD|F)?|--generate-\S*dependencies\S*|--?(ptx|cubin|fatbin|dryrun|run|lib|cuda)": (
        "chooses the compiler's output, which kernelpkg does; remove it"
    ),
    r"-imacros|-fprofile-use|-fauto-profile|-iprefix|-iwithprefix\w*|--embed-dir": (
        "reads a file that a bundle cannot record; remove it"
    ),
}


class UnsupportedArchError(InputError):
    """In a matrix, such a cell is skipped."""


def arch_for(manifest: Manifest, gpu: Arch) -> Arch:
    """The arch to build for a host: its explicit suffix, or the closest that the module names."""
    if gpu.suffix or manifest.generated:
        return gpu
    for archs in (named_archs(manifest.flags), manifest.archs):
        fitting = [
            arch
            for arch in archs
            if arch.runs_on(gpu) and (arch.capability == gpu.capability or arch.suffix == "f")
        ]
        if fitting:
            return min(fitting, key=lambda arch: arch.preference)
    return gpu


def resolve_arch(manifest: Manifest, asked: Arch) -> Arch:
    """The arch to record for a build that is asked for, or an error if the flags forbid it.

    A plain arch may be narrowed, as 9.0 to 9.0a, by a library's flags or by the generator that
    wrote the manifest. An explicit suffix is never changed.
    """
    lists = (manifest.flags, *manifest.source_flags.values())
    for flags in (*lists, manifest.cxx_flags, manifest.link_flags):
        _check_allowed(flags)
    if any(re.search(r"(?:^|,)--?rpath(?:$|[=,])", flag) for flag in manifest.link_flags):
        raise InputError("an rpath ties the library to this machine", "remove it from link_flags")
    if manifest.kind == "cubin" and any(map(needs_device_link, lists)):
        raise InputError(
            "a cubin module cannot use relocatable device code",
            'remove -rdc, or set kind = "library"',
        )
    arch = best_listed_arch(manifest, asked) if manifest.generated and manifest.archs else asked
    if manifest.kind == "library" and not arch.suffix:
        for named in filter(None, map(named_archs, lists)):
            runnable = [other for other in named if other.runs_on(asked)]
            if runnable and not any(_covers(other, arch) for other in runnable):
                arch = asked._replace(suffix=min(runnable, key=lambda a: a.preference).suffix)
    for named in filter(None, map(named_archs, lists)):
        agrees = any(_covers(other, arch) for other in named)
        if not agrees or (manifest.kind == "cubin" and arch not in named):
            raise InputError(
                f"its flags build for {', '.join(map(str, named))}, "
                f"which contradicts the target {asked}",
                "remove -gencode and -arch from the flags, and list the archs under `archs`",
            )
    return arch


def best_listed_arch(manifest: Manifest, asked: Arch) -> Arch:
    """The best of the archs of a manifest that is good for those alone."""
    fitting = [a for a in manifest.archs if (a == asked if asked.suffix else a.runs_on(asked))]
    if not fitting:
        raise UnsupportedArchError(
            f"it is written for {', '.join(map(str, manifest.archs))}, not {asked}",
            "ask for one of those, or record it again for this GPU",
        )
    return min(fitting, key=lambda arch: arch.preference)


def with_arch(flags: Sequence[str], arch: Arch) -> tuple[str, ...]:
    """nvcc's flags for a settled arch."""
    if named_archs(flags):
        return tuple(flags)
    return (*flags, f"-gencode=arch={str(arch).replace('sm', 'compute')},code={arch}")


def only_arch(flags: Sequence[str], arch: Arch) -> tuple[str, ...]:
    """A cubin holds one arch's code and no PTX, however many its flags list."""
    virtual = str(arch).replace("sm", "compute")
    for _, value in _arch_options(flags):
        if match := re.match(rf"arch=(compute_\w+),.*\b{arch}\b", value):
            virtual = match[1]
    kept = []
    words = iter(flags)
    for flag in words:
        if not (match := _ARCH_FLAG.fullmatch(flag)):
            kept.append(flag)
        elif not match[2]:
            next(words, None)
    return (*kept, f"-gencode=arch={virtual},code={arch}")


def needs_device_link(flags: Sequence[str]) -> bool:
    pattern = r"(?:^| )(?:(?:-rdc|--relocatable-device-code)[= ]true|-dc|--device-c)(?: |$)"
    return bool(re.search(pattern, " ".join(flags)))


def arch_flags(flags: Sequence[str]) -> list[str]:
    return [f"{name}={value}" for name, value in _arch_options(flags)]


def _covers(code: Arch, target: Arch) -> bool:
    """Whether `code` runs on every GPU that a bundle for `target` is offered to."""
    return code.runs_on(target) and (code.suffix != "a" or target.suffix == "a")


def _arch_options(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(flags)
    for flag in words:
        if match := _ARCH_FLAG.fullmatch(flag):
            yield match[1], match[2] or next(words, "")
        elif _TO_OTHERS.fullmatch(flag):
            next(words, None)


def named_archs(flags: Sequence[str]) -> list[Arch]:
    """The archs that flags ask for: of machine code where there is any, and else of PTX."""
    found: list[Arch] = []
    options = list(_arch_options(flags))
    virtual = [value for name, value in options if "arch" in name]
    if virtual and any(name in ("-code", "--gpu-code") for name, _ in options):
        options = [(n, f"{virtual[-1]},{v}") for n, v in options if "arch" not in n]  # one -gencode
    for name, value in options:
        code = re.findall(r"(?:sm|lto)_(\w+)", value) or re.findall(r"compute_(\w+)", value)[-1:]
        if not code:
            raise InputError(
                f"the flag {name}={value} does not name one target",
                "remove it, and list the archs under `archs`",
            )
        for arch in map(parse_arch, code):
            # Code that is compiled from compute_90a is bound to 9.0, whatever `code` says.
            specific = f"compute_{arch.major}{arch.minor}a" in value
            found.append(arch._replace(suffix="a") if specific else arch)
    return list(dict.fromkeys(found))


def _check_allowed(flags: Sequence[str]) -> None:
    for previous, flag in zip(("", *flags), flags, strict=False):
        if not flag.isprintable():
            raise InputError(f"the flag {flag!r} holds a control character", "remove it")
        words = [] if _TO_OTHERS.fullmatch(previous) else [flag]
        if _TO_GXX.match(flag) or _TO_GXX.fullmatch(previous):
            words = re.split(r"[, ]|(?<=[a-z])=(?=-)", flag)
        for pattern, reason in _REFUSED.items():
            if any(re.fullmatch(rf"(?:{pattern})(?:=.*)?", word) for word in words):
                problem, _, remedy = reason.partition("; ")
                raise InputError(f"the flag {flag} {problem}", remedy)
