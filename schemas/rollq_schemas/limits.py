"""Bounds that producers check at submit and workers check again."""

import re

import numpy as np

FORMAT = 1

MAX_PROMPT_TOKENS = 2_000_000
MAX_SAMPLES = 1_024
MAX_TOP_LOGPROBS = 1_024
MAX_NAME_BYTES = 256
MAX_JOB_BYTES = 64 * 1024 * 1024
# Redis takes no string over 512 MiB.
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

# Shorter text cannot pass the limits on parts and values.
_SHORT_BYTES = 256 * 1024
_BYTES_AT_ONCE = 1024 * 1024
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def check_json(data: bytes) -> None:
    """Refuse JSON by its shape before it is decoded, since a few megabytes of `[],` would fill the memory.

    Raises `ValueError` past a limit. Whether it is JSON at all is for the decoder to say.
    """
    if len(data) <= _SHORT_BYTES and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    quotes = containers = commas = depth = 0
    for start in range(0, len(codes), _BYTES_AT_ONCE):
        piece = codes[start : start + _BYTES_AT_ONCE]
        is_quote = piece == ord('"')
        outside = piece[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)]
        steps = _STEPS[outside]
        steps = steps[steps != 0]
        if depth + steps.cumsum().max(initial=0) > MAX_NESTING:
            raise ValueError(f"it nests deeper than {MAX_NESTING} levels; flatten it")
        depth += int(steps.sum())
        quotes += int(np.count_nonzero(is_quote))
        containers += int(np.count_nonzero(steps > 0))
        commas += int(np.count_nonzero(outside == ord(",")))
        if containers + quotes // 2 > MAX_JSON_PARTS:
            raise ValueError(f"it has over {MAX_JSON_PARTS:,} lists, objects and strings; split it")
        if commas >= MAX_JSON_VALUES:
            raise ValueError(f"it has over {MAX_JSON_VALUES:,} values; split it")


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def untried_vllm(version: str) -> str | None:
    """A warning, if this release is not among those."""
    if release_of(OLDEST_VLLM) <= release_of(version) <= release_of(NEWEST_VLLM):
        return None
    checked = f"rollq was checked with vLLM {OLDEST_VLLM} to {NEWEST_VLLM}, and this is {version}"
    return f"{checked}; run `rollq verify` before you train on it"
