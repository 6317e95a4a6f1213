"""From a row's turns, tools and system message to the chat of its job.

ShareGPT's turns become messages, and Arrow's padding is removed. An Arrow column has one type, so each object in it
gains the fields of all the others as null, and an integer becomes a float where another row has a fraction. A chat
template would print both as they are, which changes the prompt.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from rollq.bulk.records import Columns, ReadOptions, Verbatim, parse_cell, structured
from rollq_schemas.text import listing, printable

# vLLM's chat requests have these beside `chat_template_kwargs`, and pass them on to the template.
_TEMPLATE_OPTIONS = {
    **dict.fromkeys(("continue_final_message", "add_generation_prompt", "enable_thinking"), bool),
    "reasoning_effort": str,
}
_TAKEN = ("tools", "system", "chat_template_kwargs", "chat_template")
CHAT_COLUMNS = (*_TAKEN, *_TEMPLATE_OPTIONS)
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "assistant", "model", "bard", "bing", "bot", "ai", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
_TEXT_FIELDS = ("value", "text")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
# In a JSON schema, no other keyword and no property can be null.
_MAY_BE_NULL = ("default", "const", "example")


def chat_fields(turns: list[dict[str, Any]], columns: Columns, reading: ReadOptions) -> dict[str, Any]:
    """The fields of the row's job that hold its chat. Raises `ValueError`, or `FileError`."""
    tools, options, template = _tools(columns), _template_options(columns), columns.get("chat_template")
    messages, tools = _without_padding([*map(_as_message, turns)], tools, columns.is_padded)
    if any(message.get("role") == "user" and message.get("content") is None for message in messages):
        raise ValueError("a user's message has no text; put that in its field `content`")
    messages = _with_system(messages, columns.get("system"), reading.system)
    for key in _TAKEN:
        columns.take(key)
    # This is how the APIs of DeepSeek and Mistral ask the model to go on with a message.
    if messages[-1].get("prefix") is True:
        options = {"continue_final_message": True} | options
    goes_on = options.get("continue_final_message") or options.get("add_generation_prompt") is False
    if reading.drop_answer and not goes_on:
        messages = _without_answer(messages, columns)
    return {"prompt": messages, "tools": tools, "chat_template_kwargs": options or None, "chat_template": template}


def _with_system(messages: list[dict[str, Any]], own: Any, default: str | None) -> list[dict[str, Any]]:
    if not isinstance(own, str | None):
        raise ValueError(f"its system must be text, not {type(own).__name__}")
    has_one = messages[0].get("role") in ("system", "developer")
    if has_one and own not in (None, messages[0].get("content")):
        raise ValueError("it has one system message in its chat and another in the column `system`; keep one")
    text = default if own is None else own
    return messages if has_one or text is None else [{"role": "system", "content": text}, *messages]


def _template_options(columns: Columns) -> dict[str, Any]:
    options = structured("chat_template_kwargs", columns.get("chat_template_kwargs"))
    if not isinstance(options, dict | None):
        raise ValueError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    options = settings_without_padding(options or {}, columns.is_padded)
    for key, kind in _TEMPLATE_OPTIONS.items():
        if (cell := columns.get(key)) is not None:
            try:
                value: object = msgspec.convert(cell, kind, strict=False)
            except msgspec.ValidationError as error:
                raise ValueError(f"its {key} is not valid: {error}") from None
            if options.setdefault(key, value) != value:
                raise ValueError(f"two of its columns set {key}; keep one")
    return options


def _tools(columns: Columns) -> list[dict[str, Any]] | None:
    if (given := structured("tools", columns.get("tools"))) is None:
        return None
    if not all(isinstance(tool, dict) or callable(tool) for tool in (given if isinstance(given, list) else [given])):
        raise columns.refusal("tools", "holds no tools", "give a list of their JSON schemas")
    return _with_parsed_schemas([given] if isinstance(given, dict) else given) or None


def _with_parsed_schemas(value: Any) -> Any:
    """A library that does not know Arrow's JSON type hands such parts of a tool on as text."""
    if isinstance(value, list):
        return list(map(_with_parsed_schemas, value))
    if type(value) is not dict:
        return value
    parts = (name for name in ("function", "parameters", "properties") if name in value)
    return value | {name: _with_parsed_schemas(structured("tools", value[name])) for name in parts}


def _without_answer(messages: list[dict[str, Any]], columns: Columns) -> list[dict[str, Any]]:
    end = len(messages)
    while end and _ROLES.get(str(messages[end - 1].get("role")).lower()) == "assistant":
        end -= 1
    if end == len(messages):
        return messages
    if all(message.get("role") == "system" for message in messages[:end]):
        raise ValueError("its chat has no question before the answer")
    if "reference_messages" in columns.rest:
        raise ValueError("its answer would replace its column reference_messages; rename that column")
    columns.rest["reference_messages"] = messages[end:]
    return messages[:end]


def _as_message(turn: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's turns have `from` and `value`. An ordinary message stays as it is."""
    role = turn.get("role")
    has_value = turn.get("content") is None and any(turn.get(name) is not None for name in _TEXT_FIELDS)
    is_sharegpt = turn.get("from") is not None if role is None else role in ("human", "gpt") or has_value
    if not is_sharegpt:
        return turn
    speaker = str(role or turn.get("from", "")).lower()
    if not role and speaker not in _ROLES:
        raise ValueError(f"a turn is from {printable(speaker, 40)!r}; call each speaker one of {listing(_ROLES, 20)}")
    said = next((turn[name] for name in ("content", *_TEXT_FIELDS) if turn.get(name) is not None), None)
    rest = {name: one for name, one in turn.items() if name not in ("from", "role", "content", *_TEXT_FIELDS)}
    if speaker != "function_call":
        return {"role": _ROLES.get(speaker, role), "content": said, **rest}
    try:
        calls = parse_cell(said) if isinstance(said, str) else said
    except ValueError as error:
        raise ValueError(f"a function_call needs its name and arguments as JSON, but {error}") from None
    tool_calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", **rest, "content": "", "tool_calls": tool_calls}


def _without_padding(messages: Any, tools: Any, is_padded: bool) -> tuple[Any, Any]:
    """A row that `is_padded` comes straight from Arrow. One that was exported from there is known by its nulls."""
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
    """Objects of the type `spared` stay as they are."""
    # A message that only calls a tool has a null content in OpenAI's own form.
    messages = [
        m
        if isinstance(m, spared)
        else {k: _without_nulls(v, spared) for k, v in m.items() if v is not None or k == "content"}
        for m in messages
    ]
    tools = _without_nulls(tools, spared)
    for schema in _objects(tools, spared):
        names = schema if schema.get("type") == "integer" else _COUNTS
        schema.update({name: _whole(schema[name]) for name in names if name in schema})
    named = (tool for tool in _objects(tools) if isinstance(tool.get("name"), str))
    parameters = {tool["name"]: tool["parameters"] for tool in named if "parameters" in tool}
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
