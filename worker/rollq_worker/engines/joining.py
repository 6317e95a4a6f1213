"""Joining a turn to the one before it in token space, with no knowledge of any model.

The engine renders and tokenises the whole conversation as usual. If that reads as the earlier turn's prompt, then its
reply, then more, the prompt becomes the earlier turn's own tokens and the tokens of that rest.
"""

import bisect
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rollq_schemas.codec.rollouts import equal_rows
from rollq_schemas.episodes import checksum
from rollq_schemas.results import Mark, Tokens

# A tokenizer may merge the last tokens of a prompt with the start of the reply, so these are compared as text.
_TAIL = 8
_SHOWN_CHARS = 40
# Text may hold any number of braces that never close, so only the latest are tried as the start of JSON.
_DEPTH = 16
_WITH_IMAGES = "the history is tokenised in another way, and a prompt with images must keep the template's tokens"
_JSON = json.JSONDecoder(strict=False)


class Tokenizer(NamedTuple):
    """Special tokens count as text both ways, and none is added."""

    decode: Callable[[list[int]], str]
    encode: Callable[[str], list[int]]


class Earlier(NamedTuple):
    token_ids: Tokens
    """Its prompt and its reply."""
    sampled: int
    mark: Mark | None
    text: str | None
    """The reply as the engine passed it on, without a stop string or the special tokens that it hides."""
    ends_in_a_stop_token: bool


class Joined(NamedTuple):
    prompt: Tokens
    shared: int
    """So many leading tokens are the earlier turn's."""
    mark: Mark
    rewritten: str | None = None


def join(rendered: Tokens, earlier: Earlier | None, tokenizer: Tokenizer | None, *, echoes: bool) -> Joined:
    """With `echoes`, the agent has written the reply back unchanged, so mere spacing is the template's doing.

    Without a tokenizer, the rendered prompt stays as it is.
    """
    if earlier is None:
        return Joined(rendered, 0, _mark(rendered, rendered))
    shared = equal_rows(earlier.token_ids, rendered)
    if shared == len(earlier.token_ids):
        return Joined(rendered, shared, _mark(rendered, rendered))
    rest = _WITH_IMAGES if tokenizer is None else _rest(rendered, earlier, tokenizer, echoes)
    if not isinstance(rest, str):
        prompt = np.concatenate([earlier.token_ids, rest])
        return Joined(prompt, len(earlier.token_ids), _mark(rendered, prompt))
    return Joined(rendered, shared, _mark(rendered, rendered), rest)


def _mark(rendered: Tokens, prompt: Tokens) -> Mark:
    tail = equal_rows(rendered[::-1][:_TAIL], prompt[::-1][:_TAIL])
    return Mark(len(rendered) - tail, checksum(rendered[: len(rendered) - tail]), tail)


def _rest(rendered: Tokens, earlier: Earlier, tokenizer: Tokenizer, echoes: bool) -> Tokens | str:
    """The tokens that follow the earlier reply, or else where the template departs from the earlier turn."""
    mark, decode = earlier.mark, tokenizer.decode
    if mark is None or checksum(rendered[: mark.length]) != mark.checksum:
        difference = _difference(decode(earlier.token_ids.tolist()), decode(rendered.tolist()))
        return f"the chat template rewrites history{difference}"
    ours, new = earlier.token_ids[-earlier.sampled - mark.tail :].tolist(), rendered[mark.length :].tolist()
    if new[: len(ours)] == ours:
        return rendered[mark.length + len(ours) :]
    text, sampled = decode(new), decode(ours)
    if text.startswith(sampled):
        return _tokens_from(len(sampled), text, new, tokenizer)
    if echoes:
        for reading in _readings(sampled, ours, earlier, decode):
            read, end = _match(reading, text)
            if read == len(reading):
                return _tokens_from(end, text, new, tokenizer)
    return f"the chat template or the engine's parser rewrites the reply{_difference(sampled, text)}"


def _readings(sampled: str, ours: list[int], earlier: Earlier, decode: Callable[[list[int]], str]) -> Iterator[str]:
    yield sampled
    if earlier.text is not None:
        end = decode(ours[-1:]) if earlier.ends_in_a_stop_token else ""
        yield decode(ours[: -earlier.sampled]) + earlier.text.removesuffix(end) + end


def _match(ours: str, theirs: str) -> tuple[int, int]:
    """How far the two read the same, apart from white space, broken characters and the form of equal JSON."""
    at = to = 0
    # This holds where each object that is still open begins, in both texts.
    opened: list[tuple[int, int]] = []
    while at < len(ours):
        if ours[at] == theirs[to : to + 1]:
            if ours[at] == "{":
                opened.append((at, to))
            elif ours[at] == "}" and opened:
                opened.pop()
            at, to = at + 1, to + 1
        elif _is_slight(ours[at]):
            at += 1
        elif _is_slight(theirs[to : to + 1]):
            to += 1
        elif ends := next(filter(None, (_same_json(ours, theirs, *starts) for starts in opened[-_DEPTH:])), None):
            (at, to), opened = ends, []
        else:
            break
    return at, to


def _is_slight(character: str) -> bool:
    return character.isspace() or character == "\N{REPLACEMENT CHARACTER}"


def _same_json(ours: str, theirs: str, at: int, to: int) -> tuple[int, int] | None:
    try:
        (one, our_end), (other, their_end) = _JSON.raw_decode(ours, at), _JSON.raw_decode(theirs, to)
    except (ValueError, RecursionError):
        return None
    return (our_end, their_end) if one == other else None


def _tokens_from(end: int, text: str, tokens: list[int], tokenizer: Tokenizer) -> Tokens:
    """The tokens of `text[end:]`. They are taken from `tokens`, except where one of those spans the cut."""
    decode = tokenizer.decode
    count = bisect.bisect_right(range(1, len(tokens) + 1), end, key=lambda count: len(decode(tokens[:count])))
    while (head := decode(tokens[:count])) != text[: max(end, len(head))] and count < len(tokens):
        count += 1
    between = tokenizer.encode(head[end:]) if len(head) > end else []
    return np.array([*between, *tokens[count:]], np.int32)


def _difference(ours: str, theirs: str) -> str:
    at, to = _match(ours, theirs)
    if at == len(ours):
        return " with other spacing"
    # A quotation that begins inside a marker is hard to read.
    if at and to and ours[at - 1] == theirs[to - 1] == "<":
        at, to = at - 1, to - 1
    had, has = ours[at : at + _SHOWN_CHARS], theirs[to : to + _SHOWN_CHARS]
    before = ours[max(0, at - _SHOWN_CHARS // 2) : at]
    return f": after {before!r} the model had {had!r}, and it now gets {has!r}"
