"""Undoing what Arrow does to chats and tools.

A column has one type, so each object in it gains the fields of all the others as null, and an integer becomes a
float where another row has a fraction. A chat template prints both as they are, which changes the prompt.
"""

from collections.abc import Iterator
from typing import Any

from rollq.bulk.records import Verbatim

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
# In a JSON schema, no other keyword and no property can be null.
_MAY_BE_NULL = ("default", "const", "example")


def without_padding(messages: Any, tools: Any, is_padded: bool) -> tuple[Any, Any]:
    """`is_padded` says that the row comes straight from Arrow. A row that was exported from there shows it."""
    if is_padded:
        messages, tools = _unpadded(messages, tools, spared=Verbatim)
    if _shows_padding(messages, tools):
        messages, tools = _unpadded(messages, tools, spared=())
    # Chat templates test whether a message has a field, so one that is null is left out whatever its origin.
    return [{name: one for name, one in m.items() if one is not None or name == "content"} for m in messages], tools


def _without_nulls(value: Any, spared: Any) -> Any:
    if isinstance(value, dict) and not isinstance(value, spared):
        return {name: _without_nulls(item, spared) for name, item in value.items() if item is not None}
    return [_without_nulls(item, spared) for item in value] if isinstance(value, list) else value


def settings_without_padding(settings: dict[str, Any], is_padded: bool) -> dict[str, Any]:
    """A setting that is null counts as not set, in every form of input."""
    nested = (pair for one in _objects(list(settings.values())) for pair in one.items())
    if is_padded or any(value is None and name not in _MAY_BE_NULL for name, value in nested):
        settings = _without_nulls(settings, Verbatim if is_padded else ())
    return {name: value for name, value in settings.items() if value is not None}


def _shows_padding(messages: Any, tools: Any) -> bool:
    """Nobody writes these nulls on purpose. Others, such as an argument or a default, may be meant."""
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    schemas = _objects([tool.get("parameters") for tool in _objects(tools)])
    return (
        any(m.get("role") == "user" and m.get("tool_calls", ()) is None for m in messages)
        or any(part.get("image_url", ()) is None or part.get("text", ()) is None for part in _objects(parts))
        or any(one is None and name not in _MAY_BE_NULL for schema in schemas for name, one in schema.items())
    )


def _unpadded(messages: Any, tools: Any, spared: Any) -> tuple[Any, Any]:
    # A message that only calls a tool has a null content in OpenAI's own form.
    messages = [
        m
        if isinstance(m, spared)
        else {k: _without_nulls(v, spared) for k, v in m.items() if v is not None or k == "content"}
        for m in messages
    ]
    tools = _without_nulls(tools, spared)
    parameters = {}
    for schema in _objects(tools, spared):
        names = schema if schema.get("type") == "integer" else _COUNTS
        schema.update({name: _whole(schema[name]) for name in names if name in schema})
    for tool in _objects(tools):
        if isinstance(tool.get("name"), str) and "parameters" in tool:
            parameters[tool["name"]] = tool["parameters"]
    for call in _objects([m.get("tool_calls") for m in messages if not isinstance(m, spared)], spared):
        if isinstance(call.get("name"), str) and "arguments" in call:
            call["arguments"] = _as_declared(call["arguments"], parameters.get(call["name"]), spared)
    return messages, tools


def _as_declared(value: Any, schema: Any, spared: Any) -> Any:
    """Only the tool's schema can tell whether 3.0 was written as 3."""
    if not isinstance(schema, dict) or isinstance(value, spared):
        return value
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {name: _as_declared(item, properties.get(name), spared) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items"), spared) for item in value]
    return _whole(value) if schema.get("type") == "integer" else value


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _objects(value: Any, spared: Any = ()) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and not isinstance(value, spared):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item, spared)
