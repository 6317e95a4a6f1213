"""Joining a streamed response to the part of it that another worker had sent.

vLLM's serving code starts again and is given the stored tokens in the steps in which they first came. It then writes
the same events again. Each is checked against the one that the client has, and left out.
"""

import re
from collections import defaultdict, deque

import msgspec

_END = b"\n\n"
# Each run of the serving code makes these values anew. Inside JSON text the quotes would be escaped, and not match.
_MADE_ANEW = re.compile(rb'"(?:created|created_at|id|item_id|call_id|system_fingerprint)": ?("[^"]*"|[\d.]+)')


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
