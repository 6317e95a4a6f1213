"""The response to an API request, as vLLM's serving code writes it."""

import contextlib
import re

import msgspec

from rollq_schemas.codec.checkpoints import encode_chunk
from rollq_schemas.results import Failure
from rollq_schemas.text import printable
from rollq_worker.jobs.splicing import Splice

# A stream has sent its 200 before it meets an error. JSON escapes the newlines that mark an event.
_ERROR_EVENT = re.compile(rb'^(?:data: (\{"error".*)|event: error\ndata: (.*))', re.MULTILINE)


class Response:
    def __init__(self) -> None:
        self.status, self.content_type = 0, ""
        self.body = bytearray()
        self.splice: Splice | None = None
        """This is set if a client may have read a part of the stream from another worker."""
        self._stored = 0

    @property
    def is_stream(self) -> bool:
        return self.content_type.startswith("text/event-stream")

    def restore(self, chunks: list[tuple[int, bytes]]) -> None:
        """This passes over the chunks that a client does: those that follow one that never reached Redis."""
        for offset, data in chunks:
            if offset <= len(self.body):
                self.body += data[len(self.body) - offset :]
        self._stored, self.splice = len(self.body), Splice(bytes(self.body)) if self.body else None

    def start(self, status: int, content_type: str) -> None:
        self.status, self.content_type = status, content_type
        if not self.is_stream:
            self.body, self.splice = bytearray(), None

    def write(self, data: bytes) -> None:
        self.body += data if self.splice is None else self.splice.new_part(data)

    def unstored_chunk(self) -> bytes | None:
        """An error is left to the result. If it is the engine's death, another worker goes on from before it."""
        error = _ERROR_EVENT.search(self.body, self._stored) if self.is_stream else None
        if not self.is_stream or (end := error.start() if error else len(self.body)) == self._stored:
            return None
        offset, self._stored = self._stored, end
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
