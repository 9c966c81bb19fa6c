"""Decide which arch a module is built for, and refuse flags that conflict with it. No I/O."""

import re
from collections.abc import Sequence

from kernelpkg.errors import InputError
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.flags import TO_GXX, Option, tokenize
from kernelpkg.model.manifest import Manifest

_ARCH_OPTIONS = ("-arch", "-code", "-gencode")
# By pattern: what is wrong with a flag, and after the semicolon what to do.
_REFUSED = {
    r"(-m|--machine[-=])(arch|tune|cpu)=native": "depends on the machine that builds; name a CPU",
    r"-ccbin|--compiler-bindir|-B.*|-specs|-fuse-ld|--sysroot|-isysroot|-noprof"
    r"|--(specs|prefix)|-wrapper|(-f|--?)plugin": (
        "replaces a part of the toolchain; choose one with CUDA_HOME and CXX"
    ),
    r"-o|--output-file|-odir|--output-directory|-keep(-dir)?|--keep(-dir)?|-objtemp|-c|-E|-S|-P|-CC?"
    r"|-M(M|D|MD|F)?|--generate-\S*dependencies\S*|--?(ptx|cubin|fatbin|dryrun|run|lib|cuda)": (
        "chooses the compiler's output; remove it, since kernelpkg chooses that"
    ),
    r"(-f|--)(profile-use|auto-profile)": (
        "looks for a profile by a path that is private to each build; remove it"
    ),
}


class UnsupportedArchError(InputError):
    """A module cannot be built for an arch. In a matrix, that cell is skipped."""


def arch_for(manifest: Manifest, gpu: Arch) -> Arch:
    """Return the arch to build for `gpu`: itself if it has a suffix, else the module's closest."""
    if gpu.suffix or manifest.generated:
        return gpu
    for archs in (named_archs(manifest.flags), manifest.archs):
        own = (arch for arch in archs if arch.capability == gpu.capability or arch.suffix == "f")
        if best := gpu.best_of(own):
            return best
    return gpu


def resolve_arch(manifest: Manifest, asked: Arch) -> Arch:
    """Return the arch to record for a build of `asked`. Raise if the flags forbid that build.

    A library's flags, or a generated manifest, may narrow a plain arch, as from 9.0 to 9.0a.
    An explicit suffix is never changed.
    """
    lists = (manifest.flags, *manifest.source_flags.values())
    for flags in (*lists, manifest.cxx_flags, manifest.link_flags):
        _check_allowed(flags)
    if any(re.search(r",--?plugin(?:$|[=,])", flag) for flag in manifest.link_flags):
        raise InputError("a plugin replaces a part of the linker", "remove it from link_flags")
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
            if (best := asked.best_of(runnable)) and not any(_covers(a, arch) for a in runnable):
                arch = asked._replace(suffix=best.suffix)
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
    """Return the best of the manifest's `archs` for `asked`. Raise if none fits."""
    if best := asked.best_of(a for a in manifest.archs if a == asked or not asked.suffix):
        return best
    if manifest.any_arch:  # a tool that asks for 9.0a asks for 10.0a too
        is_specific = all(a.suffix for a in manifest.archs) and asked.capability >= (9, 0)
        return asked._replace(suffix=asked.suffix or "a") if is_specific else asked
    raise UnsupportedArchError(
        f"it is written for {', '.join(map(str, manifest.archs))}, not {asked}",
        "ask for one of those, or record it again for this GPU",
    )


def with_arch(flags: Sequence[str], arch: Arch) -> tuple[str, ...]:
    """Return `flags`, with a -gencode for `arch` if they name no arch."""
    return tuple(flags) if named_archs(flags) else only_arch(flags, arch)


def only_arch(flags: Sequence[str], arch: Arch) -> tuple[str, ...]:
    """Return `flags` with one -gencode only: a cubin holds one arch's code, and no PTX."""
    virtual = str(arch).replace("sm", "compute")
    for _, value, _ in arch_options(flags):
        if match := re.match(rf"arch=(compute_\w+),.*\b{arch}\b", value):
            virtual = match[1]
    kept = (word for o in tokenize(flags) if o.name not in _ARCH_OPTIONS for word in o.words)
    return (*kept, f"-gencode=arch={virtual},code={arch}")


def for_debugging(flags: Sequence[str]) -> list[str]:
    """Return `flags` with -G, and without those that would turn it into line tables or errors."""
    text = re.sub(r"(?m)^--?(?:dopt|Werror)(?:=|\n).*$", "", "\n".join(flags))
    return [*filter(None, text.split("\n")), "-G"]


def flag_for_ptx(manifest: Manifest) -> str | None:
    """Return a typed flag that asks for PTX, which a bundle is never chosen by."""
    for flags in () if manifest.generated else (manifest.flags, *manifest.source_flags.values()):
        for name, value, words in arch_options(flags):
            if "compute_" in (value.partition("code=")[2] if name == "-gencode" else value):
                return " ".join(words)
    return None


def needs_device_link(flags: Sequence[str]) -> bool:
    return any(o.name == "-dc" or (o.name, o.value) == ("-rdc", "true") for o in tokenize(flags))


def _covers(code: Arch, target: Arch) -> bool:
    """Return True if `code` runs on every GPU that may get a bundle built for `target`."""
    return code.runs_on(target) and (code.suffix != "a" or target.suffix == "a")


def arch_options(flags: Sequence[str]) -> list[Option]:
    return [option for option in tokenize(flags) if option.name in _ARCH_OPTIONS]


def named_archs(flags: Sequence[str]) -> list[Arch]:
    """Return the archs in `flags`: each option's machine code, or its PTX if it has none."""
    found: list[Arch] = []
    options = [(name, value) for name, value, _ in arch_options(flags)]
    virtual = [value for name, value in options if name == "-arch"]
    if virtual and "-code" in dict(options):  # together, -arch and -code act as one -gencode
        options = [(name, f"{virtual[-1]},{value}") for name, value in options if name != "-arch"]
    for name, value in options:
        code = re.findall(r"(?:sm|lto)_(\w+)", value) or re.findall(r"compute_(\w+)", value)[-1:]
        if not code:
            raise InputError(
                f"the flag {name}={value} does not name one target",
                "remove it, and list the archs under `archs`",
            )
        for arch in map(parse_arch, code):
            # Code that is compiled from compute_90a runs only on 9.0, whatever `code` says.
            specific = f"compute_{arch.major}{arch.minor}a" in value
            found.append(arch._replace(suffix="a") if specific else arch)
    return list(dict.fromkeys(found))


def _check_allowed(flags: Sequence[str]) -> None:
    for option in tokenize(flags):
        if not (flag := " ".join(option.words)).isprintable():
            raise InputError(f"the flag {flag!r} holds a control character", "remove it")
        for_gxx = flag.startswith((*TO_GXX, "-Wp"))
        words = re.split(r"[, ]|(?<=[a-z])=(?=-)", flag) if for_gxx else option.words[:1]
        for pattern, reason in _REFUSED.items():
            if any(re.fullmatch(rf"(?:{pattern})(?:=.*)?", word) for word in words):
                problem, _, remedy = reason.partition("; ")
                raise InputError(f"the flag {flag} {problem}", remedy)
