"""Read and write `module.toml`, which describes a module."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model import user_toml
from kernelpkg.model.arch import Arch, Cuda, parse_archs, parse_cudas
from kernelpkg.model.codec import without_empty
from kernelpkg.model.flags import flags_of, split_search_dirs, written
from kernelpkg.model.names import check_name, check_version, parse_torch_versions
from kernelpkg.model.signature import (
    Signature,
    check_function,
    check_kernel_name,
    parse_param,
    split_params,
)
from kernelpkg.model.user_toml import Table

FILE_NAME = "module.toml"

_COMPILED = {"include_dirs", "system_include_dirs", "flags", "source_flags", "patches", "cuda"}
_EVERY_KIND = {"name", "version", "kind", "sources", "archs", "generated", "registry", "public_key"}
_KEYS = {
    "cubin": _EVERY_KIND | _COMPILED | {"kernels"},
    "library": _EVERY_KIND | _COMPILED | {"cxx_flags", "link_flags", "embedded_cubins", "any_arch"},
    "torch": _EVERY_KIND | _COMPILED | {"cxx_flags", "link_flags", "torch"},
    "files": _EVERY_KIND | {"requires"},
}
_ALL_KEYS = sorted(set().union(*_KEYS.values()))
KINDS = tuple(_KEYS)


class Manifest(NamedTuple):
    """The keys of `module.toml`. After `sources.local.bind`, each path is a ref."""

    name: str
    version: str
    sources: tuple[str, ...]
    kind: str = "cubin"
    include_dirs: tuple[str, ...] = ()
    system_include_dirs: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    archs: tuple[Arch, ...] = ()
    cuda: tuple[Cuda, ...] = ()
    generated: bool = False  # a program wrote it for one target; one label may cover many such
    source_flags: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # used instead of `flags`
    embedded_cubins: Mapping[str, str] = MappingProxyType({})
    kernels: Mapping[str, Signature] = MappingProxyType({})
    requires: Mapping[str, str] = MappingProxyType({})
    any_arch: bool = False  # though generated, it can be built for other archs than `archs`
    registry: str = ""  # the author's own, which serves this module alone
    public_key: str = ""  # it vouches for this module alone
    torch: tuple[str, ...] = ()  # the versions that the farm builds an extension for
    # From the tables of `kernels`: a kernel's C++ name, and the source that is to instantiate it.
    functions: Mapping[str, str] = MappingProxyType({})
    function_sources: Mapping[str, str] = MappingProxyType({})

    def rewrite(self, path: Callable[[str], str], flag: Callable[[str], str]) -> "Manifest":
        """Return a copy with `path` applied to every path, and `flag` to every flag."""

        def paths(items: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(map(path, items)))

        return self._replace(
            include_dirs=paths(self.include_dirs),
            system_include_dirs=paths(self.system_include_dirs),
            sources=paths(self.sources),
            patches=paths(self.patches),
            embedded_cubins={name: path(file) for name, file in self.embedded_cubins.items()},
            flags=tuple(map(flag, self.flags)),
            cxx_flags=tuple(map(flag, self.cxx_flags)),
            link_flags=tuple(map(flag, self.link_flags)),
            source_flags={path(s): tuple(map(flag, f)) for s, f in self.source_flags.items()},
            function_sources={name: path(file) for name, file in self.function_sources.items()},
        )

    def to_table(self, flags: Callable[[tuple[str, ...]], object] = written) -> Table:
        """Return the TOML table that `parse_manifest` reads back as this manifest.

        `flags` gives the value for each list of flags.
        """
        table: Table = {
            key: [str(item) for item in value] if isinstance(value, tuple) else value
            for key, value in self._asdict().items()
        }
        table |= {key: flags(getattr(self, key)) for key in ("flags", "cxx_flags", "link_flags")}
        table["source_flags"] = {source: flags(f) for source, f in self.source_flags.items()}
        table["embedded_cubins"] = dict(self.embedded_cubins)
        functions, sources = table.pop("functions"), table.pop("function_sources")
        table["kernels"] = {
            name: without_empty({"function": functions.get(name), "source": sources.get(name)})
            | {"params": list(map(str, params))}
            for name, params in self.kernels.items()
        }
        table["requires"] = dict(self.requires)
        return without_empty(table)


def parse_manifest(table: Table) -> Manifest:
    kind = _check_shape(table)

    def texts(key: str) -> tuple[str, ...]:
        return user_toml.texts_of(table.get(key, []), key)

    def subtable(key: str) -> Table:
        return user_toml.table_of(table.get(key, {}), key)

    def strings(key: str) -> dict[str, str]:
        return {name: user_toml.text_of(v, f"{key}.{name}") for name, v in subtable(key).items()}

    nvcc = split_search_dirs(flags_of(table.get("flags", []), "flags"))
    cxx = split_search_dirs(flags_of(table.get("cxx_flags", []), "cxx_flags"))
    kernels = {check_kernel_name(k): _kernel_table(k, v) for k, v in subtable("kernels").items()}

    def of_kernels(key: str) -> dict[str, str]:
        given = {name: kernel[key] for name, kernel in kernels.items() if key in kernel}
        return {name: user_toml.text_of(v, f"kernels.{name}.{key}") for name, v in given.items()}

    return Manifest(
        name=check_name(user_toml.text_of(table["name"], "name")),
        version=check_version(user_toml.text_of(table["version"], "version")),
        kind=kind,
        sources=texts("sources"),
        include_dirs=texts("include_dirs") + nvcc.include_dirs + cxx.include_dirs,
        system_include_dirs=(
            texts("system_include_dirs") + nvcc.system_include_dirs + cxx.system_include_dirs
        ),
        flags=nvcc.flags,
        cxx_flags=cxx.flags,
        link_flags=flags_of(table.get("link_flags", []), "link_flags"),
        patches=texts("patches"),
        archs=parse_archs(texts("archs")),
        cuda=parse_cudas(texts("cuda")),
        torch=parse_torch_versions(texts("torch")),
        generated=user_toml.boolean_of(table.get("generated", False), "generated"),
        source_flags={s: _source_flags(s, v) for s, v in subtable("source_flags").items()},
        embedded_cubins=strings("embedded_cubins"),
        kernels={name: _signature(name, kernel) for name, kernel in kernels.items()},
        functions={k: check_function(k, text) for k, text in of_kernels("function").items()},
        function_sources=of_kernels("source"),
        requires=strings("requires"),
        any_arch=user_toml.boolean_of(table.get("any_arch", False), "any_arch"),
        registry=user_toml.text_of(table.get("registry", ""), "registry"),
        public_key=user_toml.text_of(table.get("public_key", ""), "public_key"),
    )


def _check_shape(table: Table) -> str:
    """Refuse unknown, misplaced and missing keys. Return the module's kind."""
    user_toml.check_keys(table, _ALL_KEYS)
    kind = user_toml.choice_of(table.get("kind", "cubin"), "kind", KINDS)
    if misplaced := [key for key in table if key not in _KEYS[kind] and table[key]]:
        fits = " or ".join(f'"{k}"' for k in KINDS if misplaced[0] in _KEYS[k])
        raise InputError(
            f"a {kind} module has no {misplaced[0]}", f"remove it, or set kind = {fits}"
        )
    if missing := [
        k for k in ("name", "version", "sources") if not user_toml.texts_of(table.get(k, []), k)
    ]:
        raise InputError(
            f"missing key {', '.join(map(repr, missing))}",
            "a manifest needs name, version and sources, above its first [table]",
        )
    if kind == "cubin" and not table.get("kernels"):
        raise InputError(
            "a cubin module must declare its kernels",
            'add [kernels.NAME] with params = ["x: ptr", "n: i32"], or run `kernelpkg init`',
        )
    return kind


def _source_flags(source: str, value: object) -> tuple[str, ...]:
    split = split_search_dirs(flags_of(value, f"source_flags of {source}"))
    if split.include_dirs or split.system_include_dirs:
        raise InputError(f"source_flags of {source} names a search folder", "use include_dirs")
    return split.flags


def _kernel_table(name: str, value: object) -> Table:
    table = user_toml.table_of(value, f"kernels.{name}")
    if stray := [key for key in table if key in _ALL_KEYS]:
        raise InputError(
            f"{stray[0]} is inside [kernels.{name}]", "move it above the first [table]"
        )
    user_toml.check_keys(table, ["params", "function", "source"], f" in [kernels.{name}]")
    if "source" in table and "function" not in table:
        raise InputError(
            f"[kernels.{name}] has a source and no function",
            'remove it: an extern "C" kernel is found in any source',
        )
    return table


def _signature(name: str, table: Table) -> Signature:
    items = user_toml.texts_of(table.get("params", []), f"kernels.{name}.params")
    return tuple(parse_param(text) for item in items for text in split_params(item))
