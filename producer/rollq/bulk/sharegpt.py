"""ShareGPT's turns, which have `from` and `value`, as chat messages."""

from typing import Any

from rollq.bulk.records import parse_cell
from rollq_schemas.text import listing, printable

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}


def as_message(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn that has a role already stays as it is. Raises `ValueError`."""
    if turn.get("role") is not None or turn.get("from") is None:
        return turn
    speaker, rest = str(turn["from"]).lower(), {k: v for k, v in turn.items() if k not in ("from", "value", "role")}
    if speaker not in _ROLES:
        raise ValueError(f"a turn is from {printable(speaker, 40)!r}; call each speaker one of {listing(_ROLES, 20)}")
    if speaker != "function_call":
        return {"role": _ROLES[speaker], **rest, "content": turn.get("value")}
    try:
        calls = parse_cell(turn["value"]) if isinstance(turn.get("value"), str) else turn.get("value")
    except ValueError as error:
        raise ValueError(f"a function_call needs its name and arguments as JSON, but {error}") from None
    tool_calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", **rest, "content": "", "tool_calls": tool_calls}
