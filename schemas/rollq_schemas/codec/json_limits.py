"""Refusing JSON by its shape before it is decoded, since a few megabytes of `[],` would fill the memory."""

import numpy as np

from rollq_schemas.limits import MAX_JSON_PARTS, MAX_JSON_VALUES, MAX_NESTING

# Shorter text cannot pass the limits on parts and values.
_SHORT_BYTES = 256 * 1024
_BYTES_AT_ONCE = 1024 * 1024
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def check_json(data: bytes) -> None:
    """Raises `ValueError` past a limit. Whether it is JSON at all is for the decoder to say."""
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
