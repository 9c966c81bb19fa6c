"""Find this machine's GPUs. Nothing here starts CUDA, which would break `fork`."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelpkg.errors import HostError
from kernelpkg.host import facts
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import Host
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


def visible_gpus() -> list[Gpu]:
    gpus = _all_gpus()
    order = visible_indices([gpu.uuid for gpu in gpus], os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [gpus[index] for index in order]


def visible_indices(uuids: Sequence[str], selection: str | None) -> list[int]:
    """Parse CUDA_VISIBLE_DEVICES as CUDA does: the first entry that names no GPU ends it."""
    if selection is None:
        return list(range(len(uuids)))
    indices: list[int] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(uuids) else []
        elif entry.startswith("MIG-"):
            matches = [0] if uuids else []  # a host that uses MIG has one GPU model
        else:
            matches = [i for i, uuid in enumerate(uuids) if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        indices += matches
    return indices


def _required_gpus() -> list[Gpu]:
    if gpus := visible_gpus():
        return gpus
    why = " (CUDA_VISIBLE_DEVICES hides them all)" if _all_gpus() else ""
    why = why or "".join(f" (NVML: {failure})" for failure in _nvml_failures)
    raise HostError(f"no GPU was found{why}, and no arch is declared", _DECLARE)


def _probed(gpu: Gpu, settings: Settings) -> Host:
    return host_of(gpu.arch, settings.cuda, settings.gpu or gpu.name, gpu.driver, gpu.driver_cuda)


def _declared(arch: Arch, settings: Settings) -> Host:
    """Return a declared arch's host. With no CUDA declared, use a real GPU of that arch, if any."""
    for gpu in () if settings.cuda else _all_gpus():
        if gpu.arch.capability == arch.capability:
            return _probed(gpu, settings)._replace(arch=arch)
    return host_of(arch, settings.cuda, settings.gpu)


@functools.cache
def _all_gpus() -> tuple[Gpu, ...]:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu"))):
        return ()  # no driver, so skip the slow import
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        _nvml_failures.append(str(error))
        return ()
    try:
        driver = pynvml.nvmlSystemGetDriverVersion()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return tuple(
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                Arch(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
                pynvml.nvmlDeviceGetUUID(handle),
                driver,
                Cuda(cuda // 1000, cuda % 1000 // 10),
            )
            for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        )
    except pynvml.NVMLError as error:
        raise HostError(f"the NVIDIA driver cannot describe a GPU: {error}", _DECLARE) from None
    finally:
        pynvml.nvmlShutdown()
