"""Reading calls and replies in any dialect, without what a harness adds that no model reads."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import msgspec
import xxhash

from rollq_schemas.codec.images import with_image_urls
from rollq_schemas.episodes import COMPLETIONS_ROUTE, MESSAGES_FIELD, LogEntry
from rollq_schemas.errors import InvalidJob
from rollq_schemas.limits import check_json
from rollq_schemas.queue import Queue
from rollq_schemas.results import ApiResponse
from rollq_schemas.text import describe

Message = dict[str, Any]

# With a `uuid`, an agent would choose an image's key in vLLM's cache, and could reach another episode's image.
_MARKS = ("cache_control", "uuid")
# A mark may be on the body or on anything in these lists. A tool's schema and a call's arguments stay whole.
_MARKED = ("messages", "input", "system", "tools", "content", "output", "tool_calls")
# Claude Code puts a block of this kind before its system prompt. It may change between calls, and vLLM drops it too.
_BILLING = "x-anthropic-billing-header"
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use")
_LINE_END = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)


def _plain(value: Any) -> Any:
    """A call may contain the OpenAI SDK's own objects, and numpy's."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidJob(f"a {type(value).__name__} cannot be part of a call; use what JSON can hold")


_sorted_json = msgspec.json.Encoder(enc_hook=_plain, order="sorted").encode


def digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(_sorted_json(values))


def as_sent(body: dict[str, Any]) -> dict[str, Any]:
    """A call from Python, as it would have come over HTTP. Encoding its images may take a while."""
    try:
        body = body | {"messages": with_image_urls(body["messages"])}
        return msgspec.json.decode(msgspec.json.encode(body, enc_hook=_plain), type=dict[str, Any])
    except (UnicodeError, RecursionError, TypeError) as error:
        raise InvalidJob(f"the call cannot be written as JSON in UTF-8: {describe(error)}") from None
    except ValueError as error:
        raise InvalidJob(str(error)) from None


def unmarked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    found = {name: item for name, item in value.items() if name not in _MARKS}
    for name in _MARKED:
        if isinstance(items := found.get(name), list):
            found[name] = [unmarked(item) for item in items if name != "system" or not _is_billing(item)]
    return found


def as_read(content: Any) -> Any:
    """A harness turns a text into a list of one part in order to mark it, and back once the mark has moved on."""
    if isinstance(content, list):
        is_text = len(content) == 1 and isinstance(content[0], dict) and content[0].keys() == {"type", "text"}
        return content[0]["text"] if is_text and content[0]["type"] == "text" else list(map(as_read, content))
    if isinstance(content, dict) and isinstance(content.get("content"), list):
        return content | {"content": as_read(content["content"])}
    return content


def messages_in(path: str, body: dict[str, Any]) -> list[Any] | str:
    """The messages of a completion are the characters or the token ids of its prompt."""
    messages = body.get(field := MESSAGES_FIELD[path])
    if path == COMPLETIONS_ROUTE:
        if isinstance(messages, list) and len(messages) == 1 and isinstance(messages[0], str | list):
            (messages,) = messages
        are_ids = isinstance(messages, list) and set(map(type, messages)) == {int}
        if messages and (are_ids or isinstance(messages, str)):
            return cast(list[Any] | str, messages)
        raise InvalidJob(
            "`prompt` must be one text or one list of token ids, and not empty; make a call for each prompt"
        )
    if isinstance(messages, str) and field == "input":
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list) or not messages:
        raise InvalidJob(f"`{field}` must be a list of at least one message")
    return messages


async def added_messages(queue: Queue, entry: LogEntry, base: LogEntry | None) -> list[Any]:
    """The messages that a turn added to those of `base`."""
    job = await queue.jobs.load(entry.job)
    if job is None or job.request is None or not isinstance(job.request.body, dict):
        return []
    kept = entry.kept if entry.kept is not None else base.count if base else 0
    messages = job.request.body[MESSAGES_FIELD[job.request.path]]
    if job.turn and job.turn.whole:
        messages = messages_in(job.request.path, job.request.body)[kept:]
    # A reply that the agent has sent back unchanged belongs to the earlier turn.
    echoes = base is not None and entry.kept is None and entry.edit is None
    if job.request.path == COMPLETIONS_ROUTE:
        return [{"role": "prompt", "content": messages[base.reply_length if base and echoes else 0 :]}]
    # Two dialects have the system prompt beside the messages.
    system = job.request.body.get("system") or job.request.body.get("instructions")
    is_new = system and (base is None or entry.begins or base.preamble != entry.preamble)
    added = itertools.dropwhile(is_assistants, messages) if echoes else messages
    return [{"role": "system", "content": system}, *added] if is_new else list(added)


class Said(NamedTuple):
    """What the assistant said, in one form for a reply and for the messages in which an agent sends it back."""

    text: str
    calls: list[tuple[str, Any]]
    """Each tool's name and its arguments, which are parsed if they are JSON."""
    reasoning: str

    def digests(self, tools: Any) -> tuple[str, str]:
        """Of the text and the calls, and of the reasoning. A harness may complete a call, and that changes neither."""
        calls = [(name, _essential(arguments, _defaults(name, tools))) for name, arguments in self.calls]
        return digest(self.text, calls), digest(self.reasoning) if self.reasoning else ""


def said_first(messages: list[Any]) -> Said | None:
    """What the leading messages have the assistant say. It is None if they are another's, or malformed."""
    own = list(itertools.takewhile(is_assistants, messages))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        text = "".join(text_of(message.get("content")) for message in own if "role" in message)
        parts = [part for message in own if isinstance(message.get("content"), list) for part in message["content"]]
        calls = [call["function"] for message in own for call in message.get("tool_calls") or ()]
        calls += [item for item in (*own, *parts) if item.get("type") in _CALL_TYPES]
        parsed = [(call["name"], _parsed(call.get("arguments", call.get("input")))) for call in calls]
        reasoning = "".join(map(_reasoning, own)) or "".join(part.get("thinking") or "" for part in parts)
        return Said(text.strip(), parsed, reasoning.strip()) if own else None
    return None


def labelled_parts(messages: list[Any]) -> Iterator[tuple[str, str]]:
    """For people to read: a reply, or one other message in a list, as texts with who or what says each."""
    if (said := said_first(messages)) is not None:
        yield from [("reasoning", said.reasoning)] if said.reasoning else []
        yield from [("assistant", said.text)] if said.text or not (said.calls or said.reasoning) else []
        yield from (("calls", f"{name}({msgspec.json.encode(arguments).decode()})") for name, arguments in said.calls)
        return
    for message in messages:
        part = "message", msgspec.json.encode(message).decode()
        with contextlib.suppress(AttributeError, TypeError):
            part = message.get("role") or "tool", text_of(message.get("content") or message.get("output")) or part[1]
        yield str(part[0]), str(part[1])


def reply_in(response: ApiResponse) -> tuple[list[Message], str | None]:
    """The reply as messages and, for the Responses API, its id."""
    if "event-stream" not in response.content_type:
        body = response.json()
        if "choices" not in body:
            return (body["output"], body["id"]) if "output" in body else (_assistant(body["content"]), None)
        (choice,) = body["choices"]
        return [choice["message"]] if "message" in choice else _assistant(choice["text"]), None
    lines = [line for line in response.body.split(b"\n") if line.startswith(b"data: {")]
    events = [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines]
    if final := events[-1].get("response"):
        return final["output"], final["id"]
    deltas = [delta for event in events for delta in _chat_deltas(event)]
    calls: dict[int, dict[str, str]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        call = calls.setdefault(part["index"], {"name": "", "arguments": ""})
        for name in call:
            call[name] += (part.get("function") or {}).get(name) or ""
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("content", "reasoning")}
    return [{"role": "assistant", **texts, "tool_calls": [{"function": call} for call in calls.values()]}], None


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or text_of(part.get("content")) for part in content)
    return content or ""


def is_assistants(message: Any) -> bool:
    return isinstance(message, dict) and (
        message.get("role") == "assistant" or message.get("type") in ("reasoning", *_CALL_TYPES)
    )


def _assistant(content: Any) -> list[Message]:
    return [{"role": "assistant", "content": content}]


def _chat_deltas(event: Message) -> list[Message]:
    """An event of a streamed completion, chat completion or message."""
    if "choices" in event:
        return [choice.get("delta") or {"content": choice.get("text")} for choice in event["choices"]]
    block = event.get("content_block") or event.get("delta") or {}
    function = {"name": block.get("name"), "arguments": block.get("partial_json")}
    calls = [{"index": event["index"], "function": function}] if any(function.values()) else []
    return [{"content": block.get("text"), "reasoning": block.get("thinking"), "tool_calls": calls}]


def _is_billing(block: Any) -> bool:
    return isinstance(block, dict) and str(block.get("text")).startswith(_BILLING)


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


def _defaults(name: str, tools: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError, KeyError, TypeError, StopIteration):
        tool = next(one for one in (tool.get("function", tool) for tool in tools) if one.get("name") == name)
        properties = (tool.get("parameters") or tool["input_schema"])["properties"]
        return {argument: schema["default"] for argument, schema in properties.items() if "default" in schema}
    return {}


def _essential(arguments: Any, defaults: dict[str, Any]) -> Any:
    """Without the arguments that could have been left out, spaces at the ends of lines, and quotes around JSON."""
    if not isinstance(arguments, dict):
        return arguments
    values = {k: _parsed(_LINE_END.sub("", v)) if isinstance(v, str) and v else v for k, v in arguments.items()}
    return {
        name: value
        for name, value in values.items()
        if (value != defaults[name] if name in defaults else not (value is False or value in (None, "", [], {})))
    }
