"""The memory that the driver reads for a launch. None of this needs a GPU.

A launch is packed into prepared memory, which avoids converting a dozen Python objects each time.
"""

import ctypes
import struct

from cuda.bindings import driver as cuda

from kernelpkg.runtime.packing import Packing
from kernelpkg.runtime.shapes import Options

# A CUlaunchConfig: the packed shape and the stream, which vary, and then its attributes.
SHAPE = struct.Struct("=7I")
_SHAPE_AND_STREAM = f"{SHAPE.size}s4xQ"
_CONFIG = struct.Struct(f"={_SHAPE_AND_STREAM}QI4x")
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # a CUlaunchAttribute: its id, and a union of 64 bytes


def packer(packing: Packing) -> struct.Struct:
    """Return what packs a launch from its plain values, its packed shape and its stream."""
    return struct.Struct(packing.format + _SHAPE_AND_STREAM)


class Frame:
    """One launch's arguments, followed by its configuration and that one's attributes."""

    def __init__(self, packing: Packing, options: Options) -> None:
        attributes = attributes_of(options)
        memory = bytearray(packing.size + _CONFIG.size) + b"".join(attributes)
        first = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        config = first + packing.size
        listed = config + _CONFIG.size if attributes else 0
        _CONFIG.pack_into(memory, packing.size, b"", 0, listed, len(attributes))
        self.packed = memoryview(memory)[: packer(packing).size]
        self.config = cuda.CUlaunchConfig(_ptr=config)
        starts = [first + start for start in packing.starts]
        self._pointers = (ctypes.c_void_p * len(starts))(*starts)
        self.params = ctypes.addressof(self._pointers) if starts else 0
        self.context = (ctypes.c_uint64 * 1)()


def attributes_of(options: Options) -> list[bytes]:
    """Return a CUlaunchAttribute for each option that is set."""
    values = {
        "CLUSTER_DIMENSION": options.cluster,
        "PROGRAMMATIC_STREAM_SERIALIZATION": options.overlap and (1, 0, 0),
        "COOPERATIVE": options.cooperative and (1, 0, 0),
    }
    return [
        _ATTRIBUTE.pack(getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}"), *value)
        for name, value in values.items()
        if value
    ]
