"""Finding the earlier turn that a call goes on from, by digests of its messages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from rollq.client.episodes.replies import Message, Said, reply_in, said_first
from rollq_schemas.episodes import MESSAGES_FIELD, PREAMBLE_FIELDS, Entry, made_by
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Turn
from rollq_schemas.results import Result


def _plain(value: Any) -> Any:
    """The OpenAI SDK's own objects, and numpy's, may stand in a call."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidJob(f"a {type(value).__name__} cannot be part of a call; use what JSON can hold")


_sorted_json = msgspec.json.Encoder(enc_hook=_plain, order="sorted").encode
_json = msgspec.json.Encoder(enc_hook=_plain).encode


def digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(_sorted_json(values))


class Place(NamedTuple):
    base: Entry | None
    """The turn with the most messages that the call's own begin with."""
    new: dict[str, Any]
    """The body without what `base` has."""
    call: str
    messages: str
    length: int
    preamble: str
    edit: str | None

    def turn(self, *, whole: bool, earlier_weights: Sequence[tuple[int, str]] = ()) -> Turn:
        base = self.base
        return Turn(
            after=(base.job, base.checksum) if base else None,
            same_preamble=not whole and base is not None and base.preamble == self.preamble,
            echoes=base is not None and self.edit is None,
            whole=whole,
            made_by=list(earlier_weights),
        )

    def entry(self, run: int, result: Result) -> Entry:
        assert result.response is not None and result.join is not None
        reply, response_id = reply_in(result.response)
        return Entry(
            job=result.id,
            run=run,
            checksum=result.join.checksum,
            after=self.base.job if self.base else None,
            call=self.call,
            messages=self.messages,
            count=self.length,
            preamble=self.preamble,
            reply=_digests(said_first(reply)),
            response=response_id,
            edit=self.edit,
            tokens=result.rollouts[0].token_count,
            made_by=sorted(made_by(result)),
        )


def messages_in(path: str, body: dict[str, Any]) -> list[Any]:
    messages = body.get(field := MESSAGES_FIELD[path])
    if isinstance(messages, str) and field == "input":
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidJob(f"`{field}` must be a list of at least one message")
    return list(messages)


def place(
    path: str, body: dict[str, Any], turns: list[Entry], previous: tuple[Entry, list[Message]] | None = None
) -> Place:
    """`previous` is a turn and its reply, if the body holds only what comes after them."""
    field, messages = MESSAGES_FIELD[path], messages_in(path, body)
    base, chain = None, [path]
    if previous is not None:
        base, messages, chain = previous[0], [*previous[1], *messages], [previous[0].messages]
    for message in messages:
        chain.append(digest(chain[-1], message))
    new = messages
    if base is None:
        earlier = {link: count for count, link in enumerate(chain[:-1])}
        count = max((turn.count for turn in turns if turn.messages in earlier), default=0)
        new = messages[count:]
        candidates = [turn for turn in turns if count and turn.messages == chain[count]]
    else:
        candidates = [base]
    rest = msgspec.json.decode(_json(body | {field: new}))
    said = said_first(rest[field])
    # The same call may have been answered several times, and the agent goes on from one of the answers.
    reply = _digests(said)
    base = max(reversed(candidates), key=lambda turn: (turn.reply[0] == reply[0], turn.reply == reply), default=None)
    preamble = xxhash.xxh3_64_hexdigest(_json([rest.get(name) for name in PREAMBLE_FIELDS]))
    options = {name: value for name, value in rest.items() if name != field and name not in PREAMBLE_FIELDS}
    return Place(
        base=base,
        new=options | {field: rest[field]} if base and base.preamble == preamble else rest,
        call=digest(chain[-1], preamble, options),
        messages=chain[-1],
        length=len(new) + (base.count if base else 0),
        preamble=preamble,
        edit=_edit(base, said, preamble) if base else None,
    )


def _digests(said: Said | None) -> tuple[str, str]:
    text, calls, reasoning = said or Said("", [], "")
    return digest(text, calls), digest(reasoning) if reasoning else ""


def _edit(base: Entry, said: Said | None, preamble: str) -> str | None:
    answer, reasoning = _digests(said)
    if base.preamble != preamble:
        return "changed the tools, instructions or template options"
    if answer != base.reply[0]:
        return "left out the reply" if said is None else "changed the reply"
    if reasoning != base.reply[1]:
        return "changed the reasoning" if reasoning else "left out the reasoning"
    return None
