"""Read cubins and shared libraries. Whatever the bytes, the only error is a FormatError."""

import re
import struct
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from kernelpkg.errors import FormatError
from kernelpkg.model.arch import Arch
from kernelpkg.model.host import version_tuple

if TYPE_CHECKING:
    from mmap import mmap

    Image = bytes | mmap

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_EM_CUDA = 190
_CPUS = {62: "x86_64", 183: "aarch64", 21: "ppc64le"}
_SHT_DYNAMIC, _SHT_NOTE, _SHT_DYNSYM, _SHT_VERNEED = 6, 7, 11, 0x6FFFFFFE
_SHT_RELA, _SHT_NOBITS, _SHT_VERSYM = 4, 8, 0x6FFFFFFF
_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 14, 15, 29
_STB_WEAK, _STB_GNU_UNIQUE = 2, 10
_SUFFIX_A = {7: 0x800, 8: 0x8}  # the bit of e_flags that means `a`, by ABI version
_LONGEST_NAME = 1 << 16
_MOST_VERSIONS = 1000


class Library(NamedTuple):
    cpu: str
    needed: tuple[str, ...]
    rpath: tuple[str, ...]
    versions: tuple[str, ...]  # the symbol versions that it needs, such as GLIBC_2.34
    undefined: tuple[str, ...]
    soname: str
    defined: tuple[str, ...]
    unique: tuple[str, ...]  # data of which a process has one copy, however many libraries have it
    taken: dict[str, list[str]]  # by soname, the versioned symbols that it cannot do without
    unversioned: tuple[str, ...]  # the others that it cannot do without

    @property
    def requires(self) -> dict[str, str]:
        """The CPU, and the newest version of each system library that this library needs."""
        found = {"cpu": self.cpu}
        versions = [v.replace("GLIBC_ABI_DT_RELR", "GLIBC_2.36") for v in self.versions]
        for name in ("glibc", "glibcxx", "cxxabi"):
            matches = (re.fullmatch(rf"{name.upper()}_([0-9.]+)", v) for v in versions)
            if numbers := [match[1] for match in matches if match]:
                found[name] = max(numbers, key=version_tuple)
        return found


class _Section(NamedTuple):
    type: int
    address: int
    offset: int
    size: int
    link: int
    info: int


def cubin_arch(image: bytes) -> Arch:
    """Return the arch of a cubin, with its suffix where the cubin records one.

    The first 64 bytes give the capability. From CUDA 13 on, only a note has the suffix.
    """
    with _reading("a cubin"):
        if _machine(image) != _EM_CUDA:
            raise ValueError("it holds no GPU code")
        (flags,) = struct.unpack_from("<I", image, 48)
        abi = image[8]
        if abi > 8:
            raise ValueError(f"its ABI version, {abi}, is unknown")
        number = (flags >> 8 if abi == 8 else flags) & 0xFF
        if number < 10:
            raise ValueError("it names no GPU")
    suffix = "a" if flags & _SUFFIX_A.get(abi, 0) else _noted_suffix(image, number)
    return Arch(number // 10, number % 10, suffix)


def cpu_of(start: bytes) -> str | None:
    """Return the CPU of the library or object file that starts with these bytes, if it is one."""
    return _CPUS.get(_machine(start)) if start.startswith(_MAGIC) and len(start) >= 20 else None


def read_library(image: "Image") -> Library:
    with _reading("a shared library"):
        if (cpu := _CPUS.get(_machine(image))) is None:
            raise ValueError("its CPU is unknown")
        sections = _sections(image)
        by_type = {section.type: section for section in sections}
        if _SHT_DYNAMIC not in by_type or _SHT_DYNSYM not in by_type:
            raise ValueError("it has no dynamic section")

        def rows(kind: int, layout: str) -> Iterator[tuple[int, ...]]:
            return struct.iter_unpack(layout, _content(image, by_type[kind]))

        strings = _content(image, sections[by_type[_SHT_DYNSYM].link]).decode("latin-1")

        def text(start: int) -> str:
            return strings[start : strings.index("\0", start, start + _LONGEST_NAME)]

        def tagged(*tags: int) -> tuple[str, ...]:
            return tuple(text(value) for tag, value in rows(_SHT_DYNAMIC, "<qQ") if tag in tags)

        versions = _versions(image, by_type[_SHT_VERNEED]) if _SHT_VERNEED in by_type else {}
        numbers = dict(enumerate(rows(_SHT_VERSYM, "<H"))) if versions else {}
        defined, unique, undefined = list[str](), list[str](), list[str]()
        taken: dict[str, list[str]] = {}
        for index, (start, info, section) in enumerate(rows(_SHT_DYNSYM, "<IBxH16x")):
            if not start:
                continue
            (defined if section else undefined).append(name := text(start))
            if section and info >> 4 == _STB_GNU_UNIQUE:
                unique.append(name)
            elif not section and info >> 4 != _STB_WEAK:
                version = versions.get(numbers[index][0]) if index in numbers else None
                taken.setdefault(text(version[0]) if version else "", []).append(name)
        unversioned = tuple(taken.pop("", ()))
        return Library(
            cpu,
            tagged(_DT_NEEDED),
            tagged(_DT_RPATH, _DT_RUNPATH),
            tuple(text(name) for _, name in versions.values()),
            tuple(undefined),
            "".join(tagged(_DT_SONAME)),
            tuple(defined),
            tuple(unique),
            taken,
            unversioned,
        )


def initial_values(image: "Image", names: Collection[str]) -> dict[str, bytes]:
    """Return the bytes that a library's variables start with. Those with pointers are left out."""
    with _reading("a shared library"):
        sections = _sections(image)
        table = {section.type: section for section in sections}[_SHT_DYNSYM]
        strings = _content(image, sections[table.link])
        tables = (_content(image, s) for s in sections if s.type == _SHT_RELA)
        pointers = sorted(at for rows in tables for (at,) in struct.iter_unpack("<Q16x", rows))
        values = {}
        for start, index, at, size in struct.iter_unpack("<I2xHQQ", _content(image, table)):
            name = strings[start : strings.index(0, start)].decode("latin-1")
            if name in names and bisect_left(pointers, at) == bisect_left(pointers, at + size):
                home = sections[index]
                part = home._replace(offset=home.offset + at - home.address, size=size)
                values[name] = bytes(size) if home.type == _SHT_NOBITS else _content(image, part)
        return values


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (struct.error, LookupError, OverflowError):
        raise FormatError(f"not {what}: it is cut short or damaged") from None
    except ValueError as error:
        raise FormatError(f"not {what}: {error}") from None


def _machine(image: "Image") -> int:
    if image[: len(_MAGIC)] != _MAGIC:
        raise ValueError("it is not a 64-bit ELF file")
    return int(struct.unpack_from("<H", image, 18)[0])


def _sections(image: "Image") -> list[_Section]:
    start, size, count = struct.unpack_from("<Q10xHH", image, 40)
    return [
        _Section(*struct.unpack_from("<4xI8xQQQII", image, start + size * index))
        for index in range(count)
    ]


def _content(image: "Image", section: _Section) -> bytes:
    if section.offset + section.size > len(image):
        raise IndexError
    return image[section.offset : section.offset + section.size]


def _noted_suffix(image: bytes, number: int) -> str:
    """Return the arch's suffix, from the note in which ptxas records its command line."""
    pattern = re.compile(rb"-arch sm_%d([af])\b" % number)
    try:
        notes = [_content(image, s) for s in _sections(image) if s.type == _SHT_NOTE][:8]
    except (struct.error, IndexError, OverflowError):
        return ""
    return next((match[1].decode() for note in notes if (match := pattern.search(note))), "")


def _versions(image: "Image", section: _Section) -> dict[int, tuple[int, int]]:
    """Return each needed version by its number, as the offsets of its soname and of its name."""
    found: dict[int, tuple[int, int]] = {}
    library, left = section.offset, _MOST_VERSIONS
    for _ in range(min(section.info, _MOST_VERSIONS)):
        count, soname, first, following = struct.unpack_from("<2xHIII", image, library)
        version = library + first
        for _ in range(min(count, left)):
            number, name, step = struct.unpack_from("<6xHII", image, version)
            found[number] = soname, name
            version += step
            left -= 1
        library += following
    return found
