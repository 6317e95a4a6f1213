"""What an assistant has said, in one form for a reply and for the messages in which an agent writes it back."""

import contextlib
import itertools
from typing import Any, NamedTuple

import msgspec

from rollq_schemas.codec.json_limits import check_json
from rollq_schemas.results import ApiResponse

Message = dict[str, Any]


class Said(NamedTuple):
    text: str
    calls: list[tuple[str, Any]]
    """Each tool's name and its arguments, which are parsed if they are JSON."""
    reasoning: str


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def is_assistants(message: Any) -> bool:
    return isinstance(message, dict) and (
        message.get("role") == "assistant" or message.get("type") in ("reasoning", "function_call")
    )


def said_first(messages: list[Any]) -> Said | None:
    """What the leading messages have the assistant say. It is None if they are another's, or malformed."""
    own = list(itertools.takewhile(is_assistants, messages))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        thoughts = (m.get("content") if m.get("type") == "reasoning" else _reasoning(m) for m in own)
        calls = [call["function"] for m in own for call in m.get("tool_calls") or ()]
        calls += [m for m in own if m.get("type") == "function_call"]
        said = Said(
            "".join(text_of(m.get("content")) for m in own if "role" in m).strip(),
            [(call["name"], _parsed(call.get("arguments"))) for call in calls],
            "".join(map(text_of, thoughts)).strip(),
        )
        return said if own else None
    return None


def _reasoning(message: Message) -> Any:
    return message.get("reasoning") or message.get("reasoning_content")


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            check_json(arguments.encode())
            return msgspec.json.decode(arguments)
    return arguments or {}


def reply_in(response: ApiResponse) -> tuple[list[Message], str | None]:
    """The reply as messages and, for the Responses API, its id."""
    if "event-stream" not in response.content_type:
        body = response.json()
        return (body["output"], body["id"]) if "output" in body else ([body["choices"][0]["message"]], None)
    lines = [line for line in response.body.split(b"\n") if line.startswith(b"data: {")]
    events = [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines]
    if final := events[-1].get("response"):
        return final["output"], final["id"]
    deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
    calls: dict[int, dict[str, str]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        call = calls.setdefault(part["index"], {"name": "", "arguments": ""})
        for name in call:
            call[name] += (part.get("function") or {}).get(name) or ""
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("content", "reasoning")}
    return [{"role": "assistant", **texts, "tool_calls": [{"function": call} for call in calls.values()]}], None
