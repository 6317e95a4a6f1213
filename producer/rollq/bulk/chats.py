"""From a row's turns, tools and system message to the chat of its job."""

from typing import Any

from rollq.bulk import sharegpt
from rollq.bulk.columns import AS_META, Columns, Remarks, structured
from rollq.bulk.padding import settings_without_padding, without_padding

CHAT_COLUMNS = ("tools", "system", "chat_template_kwargs")


class ChatMaker:
    def __init__(self, system: str | None, drop_answer: bool, remarks: Remarks) -> None:
        self._system, self._drop_answer, self._remarks = system, drop_answer, remarks

    def job_fields(self, turns: list[dict[str, Any]], columns: Columns, is_padded: bool) -> dict[str, Any]:
        tools, options = self._tools(columns), structured("chat_template_kwargs", columns.get("chat_template_kwargs"))
        if not isinstance(options, dict | None):
            raise ValueError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
        options = settings_without_padding(options or {}, is_padded) or None
        messages, tools = without_padding([*map(sharegpt.as_message, turns)], tools, is_padded)
        if any(message.get("role") == "user" and message.get("content") is None for message in messages):
            raise ValueError("a user's message has no text; put that in its field `content`")
        messages = self._with_system(messages, columns.get("system"))
        for key in CHAT_COLUMNS:
            if key != "tools" or tools is not None or columns.get(key) is None:
                columns.take(key)
        if not (options and options.get("continue_final_message")):
            messages = self._without_answer(messages, columns)
        return {"prompt": messages, "tools": tools, "chat_template_kwargs": options}

    def _tools(self, columns: Columns) -> list[dict[str, Any]] | None:
        if (tools := structured("tools", columns.get("tools"))) is None or _are_tools(tools):
            return _with_parsed_schemas([tools] if isinstance(tools, dict) else tools) or None
        self._remarks.add(f"the column 'tools' {AS_META}; to have it used, give a list of the tools' JSON schemas")
        return None

    def _with_system(self, messages: list[dict[str, Any]], own: Any) -> list[dict[str, Any]]:
        if not isinstance(own, str | None):
            raise ValueError(f"its system must be text, not {type(own).__name__}")
        has_one = messages[0].get("role") in ("system", "developer")
        if has_one and own not in (None, messages[0].get("content")):
            raise ValueError("it has one system message in its chat and another in the column `system`; keep one")
        if self._system is not None and (has_one or own is not None):
            self._remarks.add("the row keeps its own system message, and does not get the one of --system")
        text = self._system if own is None else own
        return messages if has_one or text is None else [{"role": "system", "content": text}, *messages]

    def _without_answer(self, messages: list[dict[str, Any]], columns: Columns) -> list[dict[str, Any]]:
        end = len(messages)
        while end and messages[end - 1].get("role") == "assistant":
            end -= 1
        if end == len(messages):
            return messages
        if not self._drop_answer:
            self._remarks.add("the chat ends with the assistant's answer, which the model will see; add --drop-answer")
            return messages
        if all(message.get("role") == "system" for message in messages[:end]):
            raise ValueError("its chat has no question before the answer")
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
