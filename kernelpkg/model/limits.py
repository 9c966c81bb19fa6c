"""Size limits for input, far above real use. Larger input is refused without being read."""

MIB = 1 << 20

MANIFEST_BYTES = 1 * MIB
SETTINGS_BYTES = 1 * MIB
LOCK_FILE_BYTES = 8 * MIB
INDEX_BYTES = 32 * MIB
RECORD_BYTES = 64 * MIB
BUNDLE_BYTES = 64 * 1024 * MIB
BUNDLE_FILES = 200_000
NAME_LENGTH = 230
FUNCTION_LENGTH = 8000
PARAMETER_BYTES = 32_764  # all that CUDA passes to a kernel
STRUCT_FIELDS = 4096  # in one parameter, with each element of an array
STRUCT_DEPTH = 16
