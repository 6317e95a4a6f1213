"""Bounds that producers check at submit and workers check again."""

FORMAT = 1

MAX_PROMPT_TOKENS = 2_000_000
MAX_SAMPLES = 1_024
MAX_NAME_BYTES = 256
MAX_META_BYTES = 64 * 1024
MAX_JOB_BYTES = 64 * 1024 * 1024
MAX_RECORD_BYTES = 512 * 1024 * 1024 - 1024
MAX_NESTING = 64
MAX_ERROR_CHARS = 2_000

# Lua prints 14 significant digits, so larger versions would not survive a script.
MAX_VERSION = 10**12
MAX_INT32 = 2**31 - 1
