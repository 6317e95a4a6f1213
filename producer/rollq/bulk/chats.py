"""From a row's turns, tools and system message to the chat of its job."""

from typing import Any

import msgspec

from rollq.bulk import sharegpt
from rollq.bulk.columns import Columns, structured
from rollq.bulk.padding import settings_without_padding, without_padding

# vLLM's chat requests have these beside `chat_template_kwargs`, and pass them on to the template.
_TEMPLATE_OPTIONS = {
    **dict.fromkeys(("continue_final_message", "add_generation_prompt", "enable_thinking"), bool),
    "reasoning_effort": str,
}
_TAKEN = ("tools", "system", "chat_template_kwargs", "chat_template")
CHAT_COLUMNS = (*_TAKEN, *_TEMPLATE_OPTIONS)


class ChatMaker:
    def __init__(self, system: str | None, drop_answer: bool) -> None:
        self._system, self._drop_answer = system, drop_answer

    def job_fields(self, turns: list[dict[str, Any]], columns: Columns, is_padded: bool) -> dict[str, Any]:
        tools, options, template = _tools(columns), _template_options(columns, is_padded), columns.get("chat_template")
        messages, tools = without_padding([*map(sharegpt.as_message, turns)], tools, is_padded)
        if any(message.get("role") == "user" and message.get("content") is None for message in messages):
            raise ValueError("a user's message has no text; put that in its field `content`")
        messages = self._with_system(messages, columns.get("system"))
        for key in _TAKEN:
            columns.take(key)
        # This is how the APIs of DeepSeek and Mistral ask the model to go on with a message.
        if messages[-1].get("prefix") is True:
            options = {"continue_final_message": True} | options
        goes_on = options.get("continue_final_message") or options.get("add_generation_prompt") is False
        if self._drop_answer and not goes_on:
            messages = _without_answer(messages, columns)
        return {"prompt": messages, "tools": tools, "chat_template_kwargs": options or None, "chat_template": template}

    def _with_system(self, messages: list[dict[str, Any]], own: Any) -> list[dict[str, Any]]:
        if not isinstance(own, str | None):
            raise ValueError(f"its system must be text, not {type(own).__name__}")
        has_one = messages[0].get("role") in ("system", "developer")
        if has_one and own not in (None, messages[0].get("content")):
            raise ValueError("it has one system message in its chat and another in the column `system`; keep one")
        text = self._system if own is None else own
        return messages if has_one or text is None else [{"role": "system", "content": text}, *messages]


def _template_options(columns: Columns, is_padded: bool) -> dict[str, Any]:
    options = structured("chat_template_kwargs", columns.get("chat_template_kwargs"))
    if not isinstance(options, dict | None):
        raise ValueError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    options = settings_without_padding(options or {}, is_padded)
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
    if (tools := structured("tools", columns.get("tools"))) is None or _are_tools(tools):
        return _with_parsed_schemas([tools] if isinstance(tools, dict) else tools) or None
    raise columns.refusal("tools", "holds no tools", "give a list of their JSON schemas")


def _without_answer(messages: list[dict[str, Any]], columns: Columns) -> list[dict[str, Any]]:
    end = len(messages)
    while end and sharegpt.is_answer(messages[end - 1]):
        end -= 1
    if end == len(messages):
        return messages
    if all(message.get("role") == "system" for message in messages[:end]):
        raise ValueError("its chat has no question before the answer")
    if "reference_messages" in columns.rest:
        raise ValueError("its answer would replace its column reference_messages; rename that column")
    columns.rest["reference_messages"] = messages[end:]
    return messages[:end]


def _with_parsed_schemas(value: Any) -> Any:
    """A library that does not know Arrow's JSON type hands such parts of a tool on as text."""
    if isinstance(value, list):
        return list(map(_with_parsed_schemas, value))
    if type(value) is not dict:
        return value
    parts = (name for name in ("function", "parameters", "properties") if name in value)
    return value | {name: _with_parsed_schemas(structured("tools", value[name])) for name in parts}


def _are_tools(value: Any) -> bool:
    return all(isinstance(tool, dict) or callable(tool) for tool in (value if isinstance(value, list) else [value]))
