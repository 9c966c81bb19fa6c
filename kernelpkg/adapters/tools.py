"""The caches that `record` and `run` know. To add one, add a row to `TOOLS`."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.model.host import Host


class Tool(NamedTuple):
    """Patterns are regular expressions, which a file's whole path in the cache must match."""

    name: str  # the last part of its module's name
    variable: str  # points the tool at a folder
    binds: tuple[str, ...] = ()  # the facts that its files depend on, beside the GPU's arch
    files: str = r".*"
    is_tuning: bool = False
    # An entry is a file, or else a folder whose files are valid only together.
    has_folders: bool = False
    # A file that appears here is proof of work, though it is no part of the cache.
    markers: str = ""
    # Makes a file that holds absolute paths true for another place: (content, its new path).
    relocate: Callable[[bytes, str], bytes] = lambda content, _path: content
    relocated: str = ""
    also_sets: Mapping[str, str] = MappingProxyType({})
    # For a variable that governs more than this cache: the folder that it stands for when it is
    # unset, which is then used in place, and where the cache is within that.
    home: str = ""
    within: str = ""
    # For a download, which is served and never recorded: what its files look like, under any name.
    recognised_by: str = ""

    def holds(self, path: str) -> bool:
        return bool(re.fullmatch(self.files, path)) and not _SCRATCH.search(path)

    def shows_work(self, path: str) -> bool:
        return bool(re.fullmatch(self.markers, path)) if self.markers else self.holds(path)

    def entry_of(self, path: str) -> str:
        return (posixpath.dirname(path) or path) if self.has_folders else path

    def requirements(self, host: Host) -> dict[str, str]:
        """Of the packages that may provide a tool, only those that are installed count."""
        names = ("capability", *(["gpu"] if self.is_tuning else []), *self.binds)
        return {name: value for name in names if (value := host.fact(name))}


def _relocate_triton_group(content: bytes, path: str) -> bytes:
    """A group lists its siblings by absolute path, and Triton compiles again if they are gone."""
    try:
        group = json.loads(content)
        for name, child in group["child_paths"].items():
            if posixpath.isabs(child):
                sibling = posixpath.basename(child)
                group["child_paths"][name] = posixpath.join(posixpath.dirname(path), sibling)
    except (ValueError, LookupError, TypeError, AttributeError):
        return content
    return json.dumps(group).encode()


def _packages(*names: str) -> tuple[str, ...]:
    return tuple(f"package:{name}" for name in names)


_SCRATCH = re.compile(r"(^|/)(tmp|locks?|tmp\.[^/]*|\.[^/]*)(/|$)|\.(lock|tmp)(\.[0-9]+)?$")
_HOST_CODE = ("python", "cpu")
_TRITON = _packages("triton", "pytorch-triton")
_FLASHINFER = _packages("flashinfer-python")
_CUTE = _packages("nvidia-cutlass-dsl", "apache-tvm-ffi")
_FLASHINFER_TUNED = (*_FLASHINFER, "sources:flashinfer", "cuda")

TOOLS = (
    Tool(
        "triton",
        "TRITON_CACHE_DIR",
        (*_TRITON, *_HOST_CODE),
        files=r".*(?<!\.autotune\.json)",
        has_folders=True,
        relocate=_relocate_triton_group,
        relocated=r"(.*/)?__grp__[^/]*",
    ),
    Tool(
        "triton-autotune",
        "TRITON_CACHE_DIR",
        _TRITON,  # Triton files each result under the hash of its kernel's source
        files=r".*\.autotune\.json",
        is_tuning=True,
        also_sets={"TRITON_CACHE_AUTOTUNING": "1"},  # or else it tunes at every start, unseen
    ),
    Tool(
        "deepgemm",
        "DG_JIT_CACHE_DIR",
        (*_packages("deep-gemm", "vllm", "sgl-kernel", "sglang-kernel"), "cuda"),
        has_folders=True,
    ),
    Tool(
        "trtllm-deepgemm",
        "TRTLLM_DG_CACHE_DIR",
        (*_FLASHINFER_TUNED, *_packages("tensorrt-llm")),  # its own key is the shape alone
        has_folders=True,
    ),
    Tool("cute-dsl", "CUTE_DSL_CACHE_DIR", (*_CUTE, *_HOST_CODE)),
    Tool(
        "flashinfer-cute-dsl",
        "FLASHINFER_WORKSPACE_BASE",
        (*_FLASHINFER, *_CUTE, *_packages("torch"), *_HOST_CODE),
        files=r"[^/]+/[^/]+/cached_ops/[^/]+_cute_dsl/[^/]+",
        has_folders=True,
        home="~",
        within=".cache/flashinfer",
    ),
    Tool("flashinfer-autotune", "FLASHINFER_AUTOTUNE_CACHE_DIR", _FLASHINFER_TUNED, is_tuning=True),
    Tool("flashinfer-calibration", "FLASHINFER_AUTOTUNE_DIR", _FLASHINFER_TUNED, is_tuning=True),
    Tool(
        "kernelpkg-tuning",
        "KERNELPKG_TUNING_FOLDER",  # each record is filed under the bundle that was tuned
        files=r".*\.json",
        is_tuning=True,
        markers=r".*\.measured",
    ),
    Tool(
        "flashinfer-cubin",
        "FLASHINFER_CUBIN_DIR",
        recognised_by=r"(.*/)?[0-9a-f]{40}/.+(\.cubin|/checksums\.txt)",
    ),
)


def tool_for(name: str, files: Iterable[str]) -> Tool | None:
    """The cache that a `files` module belongs in."""
    last = name.rpartition("/")[2].replace("_", "-")
    if named := next((tool for tool in TOOLS if tool.name == last), None):
        return named
    downloads = [tool for tool in TOOLS if tool.recognised_by]
    return next(
        (t for path in files for t in downloads if re.fullmatch(t.recognised_by, path)), None
    )


def layout(tool: Tool, files: Iterable[str]) -> dict[str, str]:
    """A bundle's files by their paths in the cache. A download may be packed as its whole wheel."""
    if not tool.recognised_by:
        return {path: path for path in files if tool.holds(path)}
    return {re.sub(r"^(\w+/)?cubins/", "", path): path for path in files}
