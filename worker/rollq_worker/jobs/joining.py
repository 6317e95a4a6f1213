"""Putting the sampled tokens of an earlier turn back into a rendered prompt.

A turn's prompt must contain the very tokens that the model sampled earlier. The engine renders and tokenises
the whole conversation as usual, and `join` then works on the outcome:

1. It checks by a checksum that the rendered tokens begin as the earlier turn's rendered prompt did.
2. It finds the earlier reply after that by comparing text, and puts the sampled tokens in its place.
3. If either step fails, the history was rewritten. The prompt stays as it was rendered, and starts a new branch.

This needs no knowledge of any model. Tokenising only the new text would save work, but would need a hook in each of
vLLM's renderers, and many tokenizers treat the start of a text specially.
"""

import bisect
import json

import numpy as np

from rollq_schemas.codec.results import equal_rows
from rollq_schemas.episodes import checksum
from rollq_schemas.queue.episodes import StoredTurn
from rollq_schemas.results import Join, Mark, Tokens
from rollq_worker.engines.base import Tokenizer

# A tokenizer may merge the last tokens of a prompt with the start of the reply, so these are compared as text.
_TAIL = 8
# A branch's reason quotes both texts, and should fit in a line or two.
_SHOWN_CHARS = 40
# Text may hold any number of braces that never close, so only the latest are tried as the start of JSON.
_DEPTH = 16
_WITH_IMAGES = "the history is tokenised in another way, and a prompt with images must keep the template's tokens"
_JSON = json.JSONDecoder(strict=False)


def join(
    rendered: Tokens, earlier: StoredTurn | None, tokenizer: Tokenizer | None, *, echoes: bool
) -> tuple[Tokens, Join]:
    """The prompt, and how it stands to the earlier turn. Without a tokenizer, the rendered prompt stays as it is.

    With `echoes`, the agent has sent the reply back unchanged, so mere spacing is the template's doing.
    """
    prompt, rewritten = rendered, None
    shared = 0 if earlier is None else equal_rows(earlier.token_ids, rendered)
    if earlier is not None and shared < len(earlier.token_ids):
        rest = _WITH_IMAGES if tokenizer is None else _rest(rendered, earlier, tokenizer, echoes)
        if isinstance(rest, str):
            rewritten = rest
        else:
            prompt, shared = np.concatenate([earlier.token_ids, rest]), len(earlier.token_ids)
    tail = equal_rows(rendered[::-1][:_TAIL], prompt[::-1][:_TAIL])
    mark = Mark(len(rendered) - tail, checksum(rendered[: len(rendered) - tail]), tail)
    return prompt, Join(shared=shared, mark=mark, rewritten=rewritten)


def _rest(rendered: Tokens, earlier: StoredTurn, tokenizer: Tokenizer, echoes: bool) -> Tokens | str:
    """The tokens that follow the earlier reply, or else where the template departs from the earlier turn."""
    mark, decode = earlier.join.mark, tokenizer.decode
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
        readings = [sampled]
        if earlier.text is not None:
            # The agent sends back what it was shown, which lacks a stop string and hidden special tokens.
            stop = decode(ours[-1:]) if earlier.ends_in_a_stop_token else ""
            readings.append(decode(ours[: -earlier.sampled]) + earlier.text.removesuffix(stop) + stop)
        for reading in readings:
            read, end = _match(reading, text)
            if read == len(reading):
                return _tokens_from(end, text, new, tokenizer)
    return f"the chat template or the engine's parser rewrites the reply{_difference(sampled, text)}"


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
        elif _is_ignored(ours[at]):
            at += 1
        elif _is_ignored(theirs[to : to + 1]):
            to += 1
        elif ends := next(filter(None, (_same_json(ours, theirs, *starts) for starts in opened[-_DEPTH:])), None):
            (at, to), opened = ends, []
        else:
            break
    return at, to


def _is_ignored(character: str) -> bool:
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
