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
