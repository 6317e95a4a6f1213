"""ShareGPT's turns, which have `from` and `value`, as chat messages."""

from typing import Any

from rollq.bulk.records import parse_cell
from rollq_schemas.text import listing, printable

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "assistant", "model", "bard", "bing", "bot", "ai", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
_TEXT_FIELDS = ("value", "text")


def is_answer(message: dict[str, Any]) -> bool:
    return _ROLES.get(str(message.get("role")).lower()) == "assistant"


def as_message(turn: dict[str, Any]) -> dict[str, Any]:
    """An ordinary message stays as it is. Raises `ValueError`."""
    role = turn.get("role")
    has_value = turn.get("content") is None and any(turn.get(name) is not None for name in _TEXT_FIELDS)
    is_sharegpt = turn.get("from") is not None if role is None else role in ("human", "gpt") or has_value
    if not is_sharegpt:
        return turn
    speaker = str(role or turn["from"]).lower()
    if role is None and speaker not in _ROLES:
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
