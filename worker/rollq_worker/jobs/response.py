"""The response to an API request, as vLLM's serving code writes it.

A client may have read a part of a streamed response from another worker. The serving code then starts again, and is
given the stored tokens in the steps in which they first came, so it writes the same events again. Each is checked
against the one that the client has, and left out. In this way rollq need not know the stream format of any API.
"""

import contextlib
import re
from collections import defaultdict, deque

import msgspec

from rollq_schemas.codec.checkpoints import encode_chunk
from rollq_schemas.results import Failure
from rollq_schemas.text import printable

_END = b"\n\n"
# Each run of the serving code makes these values anew. Inside JSON text the quotes would be escaped, and not match.
_MADE_ANEW = re.compile(rb'"(?:created|created_at|id|item_id|call_id|system_fingerprint)": ?("[^"]*"|[\d.]+)')
# A stream has sent its 200 before it meets an error. JSON escapes the newlines that mark an event.
_ERROR_EVENT = re.compile(rb'^(?:data: (\{"error".*)|event: error\ndata: (.*))', re.MULTILINE)

# vLLM writes these for an aborted sample too, if it has called a tool, has no token, or is for the Responses route.
_WHOLE_OR_CUT = {
    b'"finish_reason":"tool_calls"': b'"finish_reason":"abort"',
    b'"stop_reason":"tool_use"': b'"stop_reason":null',
    b'"stop_reason":"end_turn"': b'"stop_reason":null',
    b'"status":"completed"': b'"status":"incomplete"',
}


class Response:
    def __init__(self) -> None:
        self.status, self.content_type = 0, ""
        self.body = bytearray()
        self._splice: Splice | None = None
        self._stored = self._sent = 0
        self._can_resume = True

    @property
    def is_stream(self) -> bool:
        return self.content_type.startswith("text/event-stream")

    @property
    def has_departed(self) -> bool:
        """Whether it cannot be the rest of what the client has read."""
        return self._splice is not None and (self._splice.has_departed or not self._can_resume)

    @property
    def has_caught_up(self) -> bool:
        return self._splice is None or (self._splice.has_caught_up and self._can_resume)

    def restore(self, offset: int, data: bytes) -> None:
        """This passes over the chunks that a client does: those that follow one that never reached Redis."""
        if offset <= len(self.body):
            self.body += data[len(self.body) - offset :]
            self._stored = self._sent = len(self.body)

    def give_up_resuming(self) -> None:
        self._can_resume = False

    def start(self, status: int, content_type: str) -> None:
        self.status, self.content_type = status, content_type
        if not self.is_stream:
            self.body = bytearray()
        elif self.body:
            self._splice = Splice(bytes(self.body))

    def write(self, data: bytes) -> None:
        if not self.has_departed:
            self.body += data if self._splice is None else self._splice.new_part(data)

    def mark_as_cut(self) -> None:
        """Nothing that the client has yet to read may pass an aborted sample for a whole one."""
        for whole, cut in _WHOLE_OR_CUT.items():
            self.body[self._sent :] = self.body[self._sent :].replace(whole, cut)

    def unstored_chunk(self) -> bytes | None:
        """An error is left to the result. If it is the engine's death, another worker goes on from before it."""
        error = _ERROR_EVENT.search(self.body, self._stored) if self.is_stream else None
        if not self.is_stream or (end := error.start() if error else len(self.body)) == self._stored:
            return None
        offset, self._stored, self._sent = self._stored, end, end
        return encode_chunk(offset, bytes(self.body[offset:end]))

    def forget_stored(self) -> None:
        self._stored = 0

    def failure(self) -> Failure | None:
        if self.status != 200:
            code = {404: "not_found", 501: "unsupported"}.get(self.status, "invalid_request")
            return Failure(code, _message(bytes(self.body)))
        event = _ERROR_EVENT.search(self.body) if self.is_stream else None
        return event and Failure("engine_error", _message(bytes(event[1] or event[2])))


def _message(text: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
        return printable(str(msgspec.json.decode(text)["error"]["message"]))
    return printable(text.decode(errors="replace"))


class _Choice(msgspec.Struct):
    index: int = 0


class _Event(msgspec.Struct):
    choices: list[_Choice] = []


def _choice_of(event: bytes) -> int | None:
    """The events of one choice keep their order, and those of several may interleave in any way."""
    try:
        choices = msgspec.json.decode(event.partition(b"data: ")[2], type=_Event).choices
    except msgspec.DecodeError:
        return None
    return choices[0].index if choices else None


class Splice:
    def __init__(self, sent: bytes) -> None:
        *events, rest = sent.split(_END)
        self.has_departed = bool(rest)
        """The new response differs from what was sent, so nothing of it may follow."""
        self._sent: dict[int | None, deque[bytes]] = defaultdict(deque)
        self._first_values: dict[bytes, bytes] = {}
        self._new: list[bytes] = []
        self._unfinished = b""
        for event in filter(_is_no_comment, events):
            self._sent[_choice_of(event)].append(event)

    @property
    def has_caught_up(self) -> bool:
        return not (self.has_departed or any(self._sent.values()))

    def new_part(self, data: bytes) -> bytes:
        """New events wait until all that was sent has been found again."""
        *events, self._unfinished = (self._unfinished + data).split(_END)
        self._new += [event for event in events if not self._is_repeated(event)]
        if not self.has_caught_up:
            return b""
        new, self._new = self._new, []
        return b"".join(_MADE_ANEW.sub(self._as_at_first, event) + _END for event in new)

    def _is_repeated(self, event: bytes) -> bool:
        if not (any(self._sent.values()) and _is_no_comment(event) and (sent := self._sent[_choice_of(event)])):
            return False
        first = sent.popleft()
        self.has_departed |= _MADE_ANEW.sub(b"", first) != _MADE_ANEW.sub(b"", event)
        self._first_values.update(zip(_MADE_ANEW.findall(event), _MADE_ANEW.findall(first), strict=False))
        return True

    def _as_at_first(self, field: re.Match[bytes]) -> bytes:
        return field[0].removesuffix(field[1]) + self._first_values.get(field[1], field[1])


def _is_no_comment(event: bytes) -> bool:
    return not event.startswith(b":")
