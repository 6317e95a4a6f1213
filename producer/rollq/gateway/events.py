"""An episode's answer as the server-sent events of its dialect.

The answer is sent only once it is whole and recorded, so no agent ever acts on a turn that its episode lacks. Until
then a stream gets events that say nothing, which keep its client's timeouts from running out.
"""

import itertools
from collections.abc import Iterator

import msgspec

from rollq.gateway.errors import OVERFLOW, ApiError
from rollq.gateway.jobs import LAST_EVENT, as_event
from rollq.gateway.requests import Json
from rollq_schemas.jobs import ANTHROPIC_ROUTE, RESPONSES_ROUTE, new_id


class Events:
    """Those of a completion or a chat completion."""

    response_id: str | None = None
    """The id of the answer, if the stream must name one before there is an answer."""

    def __init__(self, body: Json) -> None:
        self._with_usage = isinstance(options := body.get("stream_options"), dict) and options.get("include_usage")

    @staticmethod
    def of(path: str, body: Json) -> "Events":
        kinds: dict[str, type[Events]] = {ANTHROPIC_ROUTE: _MessageEvents, RESPONSES_ROUTE: _ResponseEvents}
        return kinds.get(path, Events)(body)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def error(self, error: ApiError) -> bytes:
        return as_event(error.body_for(""))

    def answer(self, answer: Json) -> bytes:
        (choice,), frame = answer["choices"], {name: answer[name] for name in ("id", "object", "created", "model")}
        choices = [choice]
        if message := choice.pop("message", None):
            frame["object"] += ".chunk"
            delta = {name: value for name, value in message.items() if value or name == "content"}
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
            first = {"index": 0, "delta": delta, "logprobs": choice.pop("logprobs", None), "finish_reason": None}
            choices = [first, choice | {"delta": {}}]
        chunks = [frame | {"choices": [one]} for one in choices]
        chunks += [frame | {"choices": [], "usage": answer["usage"]}] if self._with_usage else []
        return b"".join([*map(as_event, chunks), LAST_EVENT])


class _MessageEvents(Events):
    def keep_alive(self) -> bytes:
        return _named("ping", {})

    def error(self, error: ApiError) -> bytes:
        body = error.body_for(ANTHROPIC_ROUTE)
        if error.status >= 500:
            # In a stream, clients try again only after this kind of error.
            body["error"]["type"] = "overloaded_error"
        return _named("error", body)

    def answer(self, answer: Json) -> bytes:
        end = {name: answer.get(name) for name in ("stop_reason", "stop_sequence")}
        begun: Json = answer | dict.fromkeys(end) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        events = [_named("message_start", {"message": begun})]
        for index, block in enumerate(answer["content"]):
            events += (_named(f"content_block_{kind}", {"index": index} | one) for kind, one in _block_events(block))
        events += _named("message_delta", {"delta": end, "usage": answer["usage"]}), _named("message_stop", {})
        return b"".join(events)


def _block_events(block: Json) -> Iterator[tuple[str, Json]]:
    texts = [name for name in ("text", "thinking", "signature") if name in block]
    empty: Json = dict.fromkeys(texts, "") if texts else {"input": {}}
    yield "start", {"content_block": block | empty}
    for name in texts:
        yield "delta", {"delta": {"type": f"{name}_delta", name: block[name]}}
    if not texts:
        arguments = msgspec.json.encode(block["input"]).decode()
        yield "delta", {"delta": {"type": "input_json_delta", "partial_json": arguments}}
    yield "stop", {}


class _ResponseEvents(Events):
    def __init__(self, body: Json) -> None:
        self.response_id, self._numbers, self._is_created = f"resp_{new_id()}", itertools.count(), False
        self._begun: Json = {"id": self.response_id, "object": "response", "model": body.get("model"), "created_at": 0}
        self._begun |= {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}

    def keep_alive(self) -> bytes:
        """Codex takes no comment for a sign of life."""
        kinds, self._is_created = ["in_progress"] if self._is_created else ["created", "in_progress"], True
        return b"".join(self._event(kind, {"response": self._begun}) for kind in kinds)

    def error(self, error: ApiError) -> bytes:
        """OpenAI's SDK raises for the field `error`. Codex reads the response, and tries again for a server's error."""
        code = OVERFLOW if error.code == OVERFLOW else "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._begun | {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", {"response": failed} | error.body_for(RESPONSES_ROUTE))

    def answer(self, answer: Json) -> bytes:
        answer["id"] = self.response_id
        self._begun = answer | {name: self._begun[name] for name in ("status", "output", "usage", "incomplete_details")}
        events = [self.keep_alive()]
        for index, item in enumerate(answer["output"]):
            where: Json = {"output_index": index}
            empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
            events.append(self._event("output_item.added", where | {"item": item | empty | {"status": "in_progress"}}))
            events += (self._event(kind, where | {"item_id": item.get("id")} | one) for kind, one in _item_events(item))
            events.append(self._event("output_item.done", where | {"item": item}))
        # vLLM ends with this event whatever the status, and some clients wait for no other.
        return b"".join([*events, self._event("completed", {"response": answer})])

    def _event(self, kind: str, fields: Json) -> bytes:
        return _named(f"response.{kind}", {"sequence_number": next(self._numbers)} | fields)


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


def _named(kind: str, fields: Json) -> bytes:
    return as_event({"type": kind} | fields, kind)
