"""Reading an agent's messages, to find the earlier turn that a call follows.

Each message gets a digest that also covers all the messages before it. A log entry holds the last such digest of its
call, so a new call follows the entry with the latest digest that its own chain contains. No turn is read for this.
The digests are stored, so a change to them would stop a restored stream from replaying its recorded calls.
"""

import asyncio
import contextlib
import itertools
from typing import Any, NamedTuple

import msgspec
import xxhash

from rollq_schemas.episodes import MESSAGES_FIELD, PREAMBLE_FIELDS, LogEntry, made_by
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Turn
from rollq_schemas.limits import check_json
from rollq_schemas.queue import Queue
from rollq_schemas.results import ApiResponse, Result

Message = dict[str, Any]


def _plain(value: Any) -> Any:
    """A call may contain the OpenAI SDK's own objects, and numpy's."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidJob(f"a {type(value).__name__} cannot be part of a call; use what JSON can hold")


_sorted_json = msgspec.json.Encoder(enc_hook=_plain, order="sorted").encode
_json = msgspec.json.Encoder(enc_hook=_plain).encode


def digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(_sorted_json(values))


class MatchedCall:
    """A call that has been compared with the log. `LogEntry` explains its digests."""

    def __init__(
        self, path: str, body: dict[str, Any], turns: list[LogEntry], previous: tuple[LogEntry, list[Message]] | None
    ) -> None:
        """`previous` is a turn and its reply, if the body holds only the messages that come after them."""
        field, new = MESSAGES_FIELD[path], _messages_in(path, body)
        if previous is None:
            chain = list(itertools.accumulate(new, digest, initial=path))
            prefixes = set(chain[:-1])
            count = max((turn.count for turn in turns if turn.messages in prefixes), default=0)
            new, candidates = new[count:], [turn for turn in turns if count and turn.messages == chain[count]]
        else:
            new, candidates = [*previous[1], *new], [previous[0]]
            chain = list(itertools.accumulate(new, digest, initial=previous[0].messages))
        rest = msgspec.json.decode(_json(body | {field: new}))
        said = said_first(rest[field])
        # The same call may have been answered several times, and the agent goes on from one of the answers.
        reply = _digests(said)
        base = max(reversed(candidates), key=lambda one: (one.reply[0] == reply[0], one.reply == reply), default=None)
        options = {name: value for name, value in rest.items() if name != field and name not in PREAMBLE_FIELDS}
        self.base = base
        """The turn that it follows."""
        self.preamble = xxhash.xxh3_64_hexdigest(_json([rest.get(name) for name in PREAMBLE_FIELDS]))
        self.new = options | {field: rest[field]} if base and base.preamble == self.preamble else rest
        """Its body, without what `base` has."""
        self.call = digest(chain[-1], self.preamble, options)
        self.messages = chain[-1]
        self.count = len(new) + (base.count if base else 0)
        self.edit = _edit(base, said, self.preamble) if base else None

    def turn(self, *, whole: bool) -> Turn:
        if self.base is None:
            return Turn(whole=whole)
        after, same_preamble = (self.base.job, self.base.checksum), not whole and self.base.preamble == self.preamble
        return Turn(after=after, same_preamble=same_preamble, echoes=self.edit is None, whole=whole)

    def entry(self, run: int, result: Result) -> LogEntry:
        assert result.response is not None and result.join is not None
        reply, response_id = reply_in(result.response)
        return LogEntry(
            job=result.id,
            run=run,
            checksum=result.join.checksum,
            after=self.base.job if self.base else None,
            call=self.call,
            messages=self.messages,
            count=self.count,
            preamble=self.preamble,
            reply=_digests(said_first(reply)),
            response=response_id,
            edit=self.edit,
            tokens=result.rollouts[0].token_count,
            made_by=sorted(made_by(result)),
        )


async def added_messages(queue: Queue, entries: list[LogEntry]) -> dict[str, list[Any]]:
    """The messages that each turn added to its conversation, by job."""
    counts = {entry.job: entry.count for entry in entries}

    async def added(entry: LogEntry) -> tuple[str, list[Any]]:
        job = await queue.jobs.load(entry.job)
        if job is None or job.request is None or not isinstance(job.request.body, dict):
            return entry.job, []
        messages = _messages_in(job.request.path, job.request.body)[counts.get(entry.after or "", 0) - entry.count :]
        # A reply that the agent has sent back unchanged belongs to the earlier turn.
        echoes = entry.after is not None and entry.edit is None
        return entry.job, list(itertools.dropwhile(_is_assistants, messages)) if echoes else messages

    return dict(await asyncio.gather(*map(added, entries)))


class Said(NamedTuple):
    """What the assistant said, in one form for a reply and for the messages in which an agent sends it back."""

    text: str
    calls: list[tuple[str, Any]]
    """Each tool's name and its arguments, which are parsed if they are JSON."""
    reasoning: str


def said_first(messages: list[Any]) -> Said | None:
    """What the leading messages have the assistant say. It is None if they are another's, or malformed."""
    own = list(itertools.takewhile(_is_assistants, messages))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        text = "".join(text_of(message.get("content")) for message in own if "role" in message)
        calls = [call["function"] for message in own for call in message.get("tool_calls") or ()]
        calls += [message for message in own if message.get("type") == "function_call"]
        parsed = [(call["name"], _parsed(call.get("arguments"))) for call in calls]
        return Said(text.strip(), parsed, "".join(map(_reasoning, own)).strip()) if own else None
    return None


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


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def _messages_in(path: str, body: dict[str, Any]) -> list[Any]:
    messages = body.get(field := MESSAGES_FIELD[path])
    if isinstance(messages, str) and field == "input":
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidJob(f"`{field}` must be a list of at least one message")
    return list(messages)


def _is_assistants(message: Any) -> bool:
    return isinstance(message, dict) and (
        message.get("role") == "assistant" or message.get("type") in ("reasoning", "function_call")
    )


def _reasoning(message: Message) -> str:
    if message.get("type") == "reasoning":
        return text_of(message.get("content"))
    return text_of(message.get("reasoning") or message.get("reasoning_content"))


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            check_json(arguments.encode())
            return msgspec.json.decode(arguments)
    return arguments or {}


def _digests(said: Said | None) -> tuple[str, str]:
    text, calls, reasoning = said or Said("", [], "")
    return digest(text, calls), digest(reasoning) if reasoning else ""


def _edit(base: LogEntry, said: Said | None, preamble: str) -> str | None:
    answer, reasoning = _digests(said)
    if base.preamble != preamble:
        return "changed the tools, instructions or template options"
    if answer != base.reply[0]:
        return "left out the reply" if said is None else "changed the reply"
    if reasoning != base.reply[1]:
        return "changed the reasoning" if reasoning else "left out the reasoning"
    return None
