import ctypes


def attribute_bytes(config: int, count: int) -> bytes:
    """Return the attributes of the CUlaunchConfig at an address. cuda-bindings cannot read them."""
    return ctypes.string_at(ctypes.c_void_p.from_address(config + 40).value, 72 * count)
