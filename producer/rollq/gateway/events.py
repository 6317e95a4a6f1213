"""A finished answer as the server-sent events of a streamed one.

An episode's turn is sent only once it is whole and recorded. So no crash can cut an agent off in mid-answer, which is
the one failure that SDKs do not retry.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

Json = dict[str, Any]


def as_events(answer: Json, *, with_usage: bool) -> bytes:
    if "choices" in answer:
        chunks = (b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in _chunks(answer, with_usage))
        return b"".join([*chunks, b"data: [DONE]\n\n"])
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, "sequence_number": at} | event))
        for at, (kind, event) in enumerate(_response_events(answer))
    )


def _chunks(completion: Json, with_usage: bool) -> Iterator[Json]:
    (choice,) = completion["choices"]
    frame = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    delta = {name: value for name, value in choice["message"].items() if value or name == "content"}
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    rest = {name: value for name, value in choice.items() if name not in ("message", "logprobs")}
    yield frame | {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]}
    yield frame | {"choices": [rest | {"delta": {}}]}
    if with_usage:
        yield frame | {"choices": [], "usage": completion["usage"]}


def _response_events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {
        "response": response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    }
    yield "response.created", begun
    yield "response.in_progress", begun
    for index, item in enumerate(response["output"]):
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "response.output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, event in _item_events(item):
            yield f"response.{kind}", {"item_id": item.get("id"), "output_index": index} | event
        yield "response.output_item.done", {"output_index": index, "item": item}
    # vLLM ends with this event whatever the status, and some clients wait for no other.
    yield "response.completed", {"response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    for index, part in enumerate(item.get("content") or ()):
        where = {"content_index": index}
        scores = {"logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else {}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | scores | {"delta": part["text"]}
        yield f"{part['type']}.done", where | scores | {"text": part["text"]}
        yield "content_part.done", where | {"part": part}
