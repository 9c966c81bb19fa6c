"""Find this machine's GPUs. Nothing here starts CUDA, which would break `fork`."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelpkg.errors import HostError
from kernelpkg.host import facts
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import UNKNOWN, Host
from kernelpkg.settings import Settings

_DECLARE = "declare the GPU with KERNELPKG_ARCH or --arch, as in KERNELPKG_ARCH=9.0"

_nvml_failures: list[str] = []


class Gpu(NamedTuple):
    name: str
    arch: Arch
    uuid: str
    driver: str
    driver_cuda: Cuda


def find_hosts(settings: Settings) -> list[Host]:
    """Return a host for each declared arch or, if there is none, for each kind of GPU found."""
    if settings.arch:
        return [_declared(arch, settings) for arch in settings.arch]
    distinct = {(gpu.arch, gpu.name): gpu for gpu in _required_gpus()}
    return [_probed(gpu, settings) for gpu in distinct.values()]


def find_host(settings: Settings, device: int = 0) -> Host:
    """Return the host of one CUDA device. Declared archs count as devices 0, 1, and so on."""
    if settings.arch:
        return _declared(settings.arch[min(device, len(settings.arch) - 1)], settings)
    gpus = _required_gpus()
    if device >= len(gpus):
        raise HostError(f"there is no GPU {device} among {len(gpus)}", "check CUDA_VISIBLE_DEVICES")
    torch = sys.modules.get("torch")
    if len({gpu.name for gpu in gpus}) > 1 and torch and torch.cuda.is_initialized():
        # CUDA numbers different GPUs fastest first, in an order that NVML cannot tell.
        name = torch.cuda.get_device_name(device)
        gpus[device] = next((gpu for gpu in _all_gpus() if gpu.name == name), gpus[device])
    return _probed(gpus[device], settings)


def host_of(
    arch: Arch,
    cuda: Cuda | None = None,
    gpu: str | None = None,
    driver: str | None = None,
    driver_cuda: Cuda | None = None,
    known: Mapping[str, str | None] | None = None,
) -> Host:
    """Return a host with this machine's software. `known` overrides facts about it."""
    given = {"gpu": gpu, "capability": f"{arch.major}.{arch.minor}", **(known or {})}
    return Host(
        arch, cuda, driver, driver_cuda, lambda n: given[n] if n in given else facts.lookup(n)
    )


def with_cpu(host: Host, cpu: str | None) -> Host:
    """Return `host` as a machine with another CPU. It keeps this Python's packages."""
    if cpu in (None, host.fact("cpu")):
        return host
    known: dict[str, str | None] = {"cpu": cpu, "cpu-features": None}
    known |= dict.fromkeys(("cpu-flags", "glibc", "glibcxx", "cxxabi"), UNKNOWN)
    return host._replace(fact=lambda name: known[name] if name in known else host.fact(name))


def visible_gpus() -> list[Gpu]:
    """Return the working GPUs that CUDA_VISIBLE_DEVICES shows."""
    return [slot for slot in _visible_slots() if isinstance(slot, Gpu)]


def visible_indices(uuids: Sequence[str], selection: str | None) -> list[int]:
    """Parse CUDA_VISIBLE_DEVICES as CUDA does: the first entry that names no GPU ends it."""
    if selection is None:
        return list(range(len(uuids)))
    indices: list[int] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(uuids) else []
        elif entry.startswith("MIG-"):
            matches = [i for i, uuid in enumerate(uuids) if uuid][:1]  # such a host has one model
        else:
            matches = [i for i, uuid in enumerate(uuids) if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        indices += matches
    return indices


def _visible_slots() -> list[Gpu | str]:
    uuids = [slot.uuid if isinstance(slot, Gpu) else "" for slot in _slots()]
    return [_slots()[i] for i in visible_indices(uuids, os.environ.get("CUDA_VISIBLE_DEVICES"))]


def _required_gpus() -> list[Gpu]:
    if gpus := visible_gpus():
        return gpus
    faults = [slot for slot in _visible_slots() or _slots() if isinstance(slot, str)]
    why = "".join(f" (NVML: {failure})" for failure in (*_nvml_failures, *faults))
    if _all_gpus() and not _visible_slots():
        why = f" (CUDA_VISIBLE_DEVICES hides them all){why}"
    raise HostError(f"no GPU was found{why}, and no arch is declared", _DECLARE)


def _probed(gpu: Gpu, settings: Settings) -> Host:
    return host_of(gpu.arch, settings.cuda, settings.gpu or gpu.name, gpu.driver, gpu.driver_cuda)


def _declared(arch: Arch, settings: Settings) -> Host:
    """Return a declared arch's host. With no CUDA declared, use a real GPU of that arch, if any."""
    for gpu in () if settings.cuda else _all_gpus():
        if gpu.arch.capability == arch.capability:
            return _probed(gpu, settings)._replace(arch=arch)
    return host_of(arch, settings.cuda, settings.gpu)


def _all_gpus() -> list[Gpu]:
    return [slot for slot in _slots() if isinstance(slot, Gpu)]


@functools.cache
def _slots() -> tuple[Gpu | str, ...]:
    """Return each GPU that NVML counts, or its fault. One that fell off the bus still counts."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu"))):
        return ()  # no driver
    from kernelpkg.host import nvml  # brings ctypes

    found: list[Gpu | str] = []
    try:
        with nvml.started() as library:
            driver = library.driver()
            for index in range(library.count()):
                try:
                    found.append(Gpu(*library.gpu(index), *driver))
                except nvml.NvmlError as error:
                    found.append(f"GPU {index}: {error}")
    except nvml.NvmlError as error:
        _nvml_failures.append(str(error))
    return tuple(found)
