"""Finding the earlier turn that a call follows, from the log alone.

Each message gets a digest that also covers all the messages before it, and a log entry holds the digests that its call
was the first to have. So the log says how many messages a new call shares with each turn. The call follows the turn
that it shares most with, or else a later one whose reply it ends with, whatever it has changed before that.

This only proposes. The worker compares the tokens, so a spelling that no model reads never starts a branch.
The digests are stored, so a change to them would stop a restored stream from replaying its recorded calls.
"""

import itertools
from typing import Any

import msgspec
import xxhash

from rollq.episodes.messages import (
    Message,
    as_read,
    digest,
    is_assistants,
    messages_in,
    reply_in,
    said_first,
    unmarked,
)
from rollq_schemas.codec.images import name_of, texts_in, with_swapped_files
from rollq_schemas.episodes import COMPLETIONS_ROUTE, MESSAGES_FIELD, PREAMBLE_FIELDS, LogEntry, made_by
from rollq_schemas.jobs import ANTHROPIC_ROUTE, Turn
from rollq_schemas.results import Result

# These say who is calling, and differ between two runs of the same agent.
_LABELS = ("model", "metadata", "client_metadata", "user", "safety_identifier", "prompt_cache_key")
# A completion's prompt has a digest for every so many characters or tokens.
_BLOCK = 256

Reply = tuple[str, str]


class _Messages:
    """A conversation whose first `start` messages are known only by their digest, `seed`."""

    def __init__(self, messages: list[Any], tools: Any, seed: str, start: int) -> None:
        self._messages, self._tools, self._start, self.count = messages, tools, start, start + len(messages)
        self.digests = dict(enumerate(itertools.accumulate(map(as_read, messages), digest, initial=seed), start))
        """By the number of messages that they cover."""
        self.last_reply = next((end for end in range(self.count, start, -1) if self._is_assistants(end - 1)), 0)
        """Where the assistant's last messages end, or 0."""

    def digest_of(self, count: int) -> str | None:
        return self.digests.get(count)

    def reply_at(self, index: int, length: int = 0, more: list[Message] | None = None) -> Reply | None:
        """What the assistant says there. That includes a prefill just before, and `more` after the last message."""
        while index <= self.count and self._is_assistants(index - 1):
            index -= 1
        said = said_first(self._messages[index - self._start :] + (more or []))
        return said.digests(self._tools) if said else None

    def reply(self, messages: list[Message], result: Result) -> tuple[Reply, int]:
        return self.reply_at(self.count, more=messages) or (digest("", []), ""), 0

    def _is_assistants(self, index: int) -> bool:
        return index >= self._start and is_assistants(self._messages[index - self._start])


class _Prompt:
    """The same for a completion, whose messages are characters or token ids."""

    last_reply = 0

    def __init__(self, prompt: str | list[Any]) -> None:
        self._prompt, self.count = prompt, len(prompt)
        starts = range(0, self.count + 1, _BLOCK)
        blocks = (prompt[start : start + _BLOCK] for start in starts)
        self.digests = dict(zip(starts, itertools.accumulate(blocks, digest, initial=COMPLETIONS_ROUTE), strict=False))

    def digest_of(self, count: int) -> str | None:
        start = count - count % _BLOCK
        return digest(self.digests[start], self._prompt[start:count]) if count <= self.count else None

    def reply_at(self, index: int, length: int = 0) -> Reply | None:
        return digest(self._prompt[index : index + length]), ""

    def reply(self, messages: list[Message], result: Result) -> tuple[Reply, int]:
        reply = messages[0]["content"] if isinstance(self._prompt, str) else result.rollouts[0].token_ids.tolist()
        return (digest(reply), ""), len(reply)


def _without_known_images(messages: Any, base: LogEntry | None, turns: list[LogEntry]) -> Any:
    """An agent that keeps only its last few screenshots changes its history, and so sends those again at each turn."""
    known, after = set[str](), base and base.job
    for turn in reversed(turns):
        if turn.job == after:
            known, after = known.union(turn.images), turn.after
    if not known or isinstance(messages, str):
        return messages
    return with_swapped_files(messages, lambda text: name if (name := name_of(text)) in known else text)


class MatchedCall:
    """A call that has been compared with the log. `LogEntry` explains its digests."""

    def __init__(
        self, path: str, body: dict[str, Any], turns: list[LogEntry], previous: tuple[LogEntry, list[Message]] | None
    ) -> None:
        """`previous` is a turn and its reply, if the body holds only the messages that come after them."""
        field, body = MESSAGES_FIELD[path], unmarked(body)
        messages, seed, start, all_turns = messages_in(path, body), path, 0, turns
        if previous is not None:
            turns, seed, start = [previous[0]], previous[0].messages, previous[0].count
            messages = [*previous[1], *messages]
        is_prompt = isinstance(messages, str) or path == COMPLETIONS_ROUTE
        self._read = _Prompt(messages) if is_prompt else _Messages(list(messages), body.get("tools"), seed, start)
        preamble = [body.get(name) for name in PREAMBLE_FIELDS[:-1]]
        preamble += [as_read(body.get("system"))] if path == ANTHROPIC_ROUTE else []
        self.preamble = xxhash.xxh3_64_hexdigest(msgspec.json.encode(preamble))
        self.messages, self.count = self._read.digest_of(self._read.count) or "", self._read.count
        self._shared = self._shared_with(turns)
        self.base, reply = self._best_of(turns)
        """The turn that it follows, or may at least share its first tokens with."""
        base, shared = self.base, self._shared[self.base.job] if self.base else 0
        self.kept = None if base is None or shared == base.count < self.count else shared
        self.echoes = base is not None and reply == base.reply
        self.begins = base is None or not (self.kept is None or self.echoes or (shared and self._read.last_reply))
        self.edit = None if base is None or self.begins else self._edit(base, reply)
        self._forks = base is not None and any(turn.after == base.job and not turn.begins for turn in turns)
        options = {name: value for name, value in body.items() if name != field and name not in PREAMBLE_FIELDS}
        added = _without_known_images(messages[shared - start :], base, all_turns)
        self.new = (options if base and base.preamble == self.preamble else body) | {field: added}
        """Its body, without what `base` has."""
        self._images = list(map(name_of, texts_in(added)))
        self.call = digest(self.messages, self.preamble, {k: v for k, v in options.items() if k not in _LABELS})

    def repeats(self, entry: LogEntry, number: int) -> bool:
        """Whether it is the call that an earlier run has recorded there. Turns with no model have no numbers either."""
        is_in_place = self.begins or entry.kept is not None or (self.base is not None and entry.after == self.base.job)
        return entry.call == self.call and is_in_place and (entry.number == number or entry.model is None)

    def departs_from(self, entry: LogEntry) -> bool:
        """A call that goes on where the record ends does not depart from it. A parallel one may have more to replay."""
        return self.begins or (self.base is not None and entry.after == self.base.job and not entry.begins)

    def turn(self, *, whole: bool) -> Turn:
        if self.base is None:
            return Turn(whole=whole)
        return Turn(
            after=(self.base.job, self.base.checksum),
            same_preamble=not whole and self.base.preamble == self.preamble,
            echoes=self.echoes,
            whole=whole,
            kept=None if whole else self.kept,
            forks=self._forks,
        )

    def entry(self, run: int, result: Result) -> LogEntry:
        assert result.response is not None and result.join is not None
        messages, response_id = reply_in(result.response)
        (reply, length), shared = self._read.reply(messages, result), self._shared[self.base.job] if self.base else 0
        return LogEntry(
            job=result.id,
            run=run,
            checksum=result.join.checksum,
            after=self.base.job if self.base else None,
            call=self.call,
            messages=self.messages,
            count=self.count,
            preamble=self.preamble,
            reply=reply,
            response=response_id,
            edit=self.edit,
            tokens=result.rollouts[0].token_count,
            made_by=sorted(made_by(result)),
            kept=self.kept,
            prefixes=[one for count, one in self._read.digests.items() if count > shared and one != self.messages],
            begins=self.begins and self.base is not None,
            reply_length=length,
            images=self._images,
        )

    def _shared_with(self, turns: list[LogEntry]) -> dict[str | None, int]:
        """How many messages the call shares with each turn, by job."""
        counts, shared = {one: count for count, one in self._read.digests.items()}, dict[str | None, int]()
        for turn in turns:
            inherited = min(shared.get(turn.after, 0), turn.count if turn.kept is None else turn.kept)
            is_whole = self._read.digest_of(turn.count) == turn.messages
            shared[turn.job] = turn.count if is_whole else max([inherited, *(counts.get(p, 0) for p in turn.prefixes)])
        return shared

    def _best_of(self, turns: list[LogEntry]) -> tuple[LogEntry | None, Reply | None]:
        """A turn, and what the call has in the place of its reply."""
        read, shared = self._read, self._shared
        shorter = [turn for turn in turns if shared[turn.job] and turn.count < self.count]
        most = max((shared[turn.job] for turn in shorter), default=0)

        def fit(turn: LogEntry) -> tuple[bool, bool, bool]:
            # The same call may have been answered several times, and the agent goes on from one of the answers.
            reply = read.reply_at(turn.count, turn.reply_length)
            return reply is not None and reply[0] == turn.reply[0], reply == turn.reply, turn.count == most

        best = max((turn for turn in reversed(shorter) if shared[turn.job] == most), key=fit, default=None)
        reply = read.reply_at(best.count, best.reply_length) if best else None
        # Another dialect, or another spelling of an early message, leaves only the last reply to go by.
        last = read.reply_at(read.last_reply) if read.last_reply else None
        for turn in itertools.takewhile(lambda turn: last is not None and turn is not best, reversed(turns)):
            # A turn that has all the messages up to that reply's end cannot have given it.
            is_in_place = shared[turn.job] < read.last_reply
            is_likelier = best is None or best.reply != last or shared[turn.job] > most
            if last and turn.reply[0] == last[0] and is_in_place and is_likelier:
                return turn, last
        if best is not None:
            return best, reply
        # A new conversation may still begin with many of a turn's tokens, which then need not be stored again.
        return max(
            reversed(turns), key=lambda one: (one.preamble == self.preamble, shared[one.job]), default=None
        ), None

    def _edit(self, base: LogEntry, reply: Reply | None) -> str | None:
        if base.preamble != self.preamble:
            return "changed the tools, instructions or template options"
        if self.kept is not None:
            return "changed the prompt" if isinstance(self._read, _Prompt) else f"changed message {self.kept + 1}"
        if reply is None or reply[0] != base.reply[0]:
            return "left out the reply" if reply is None else "changed the reply"
        if reply[1] != base.reply[1]:
            return "changed the reasoning" if reply[1] else "left out the reasoning"
        return None
