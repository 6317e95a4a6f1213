"""Bounds that producers check at submit and workers check again."""

import re

FORMAT = 1

MAX_PROMPT_TOKENS = 2_000_000
MAX_SAMPLES = 1_024
MAX_NAME_BYTES = 256
MAX_JOB_BYTES = 64 * 1024 * 1024
MAX_RECORD_BYTES = 512 * 1024 * 1024 - 1024
MAX_NESTING = 64
MAX_JSON_PARTS = 500_000
MAX_JSON_VALUES = 4_000_000
MAX_ERROR_CHARS = 2_000
MAX_TURNS = 10_000
# The ids of an episode's jobs begin with its own.
MAX_EPISODE_ID_BYTES = 200

# Lua prints 14 significant digits, so larger versions would not survive a script.
MAX_VERSION = 10**12
MAX_INT32 = 2**31 - 1

# The releases of vLLM that the tests run or `make check-vllm` checks. The `gpu` extra admits the same.
OLDEST_VLLM, NEWEST_VLLM = "0.30.0", "0.36.0"


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def untried_vllm(version: str) -> str | None:
    """A warning, if this release is not among those."""
    if release_of(OLDEST_VLLM) <= release_of(version) <= release_of(NEWEST_VLLM):
        return None
    checked = f"rollq was checked with vLLM {OLDEST_VLLM} to {NEWEST_VLLM}, and this is {version}"
    return f"{checked}; run `rollq verify` before you train on it"
