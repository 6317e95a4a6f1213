"""Chats and tools as data-set libraries hand them over, turned into plain lists and dicts."""

import inspect
import math
from collections.abc import Collection, Mapping, Set
from typing import Any

# These methods turn the containers of pyarrow, polars, numpy, pandas and torch into plain Python values.
_CONVERSIONS = ("as_py", "to_pylist", "to_dicts", "to_list", "tolist")


def plain(value: Any) -> Any:
    """Turn a library's containers into lists and dicts. Unknown types stay, for the encoder to refuse."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if not ("role" in value and is_missing(item))}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "model_dump"):
        return plain(value.model_dump(exclude_unset=True))
    if hasattr(value, "iterrows"):
        return [plain(row.to_dict()) for _, row in value.iterrows()]
    if hasattr(value, "iloc") and "role" in value.index:
        return plain(value.to_dict())
    for conversion in _CONVERSIONS:
        if hasattr(value, conversion):
            return plain(getattr(value, conversion)())
    return [plain(item) for item in value] if isinstance(value, Collection) and not isinstance(value, Set) else value


def is_missing(field: Any) -> bool:
    """pandas fills in a field that only other messages have, and a template would print that as `nan`."""
    return (isinstance(field, float) and math.isnan(field)) or type(field).__name__ in ("NAType", "NaTType")


def plain_tools(tools: Any) -> Any:
    """As for `apply_chat_template`, a tool may be a function with type hints and a docstring."""
    tools = plain(tools)
    if not isinstance(tools, list) or not any(map(inspect.isroutine, tools)):
        return tools
    from transformers.utils import get_json_schema

    return [get_json_schema(tool) if inspect.isroutine(tool) else tool for tool in tools]
