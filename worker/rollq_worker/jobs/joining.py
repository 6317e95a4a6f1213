"""Putting the sampled tokens of an earlier turn back into a rendered prompt.

A turn's prompt must contain the very tokens that the model sampled earlier. The engine renders and tokenises
the whole conversation as usual, and `join` then works on the outcome:

1. It checks by a checksum that the rendered tokens begin as the earlier turn's rendered prompt did.
2. It finds the earlier reply after that, and puts the sampled tokens in its place. Text is found by comparing it.
   Tool calls come back from the parser and the template in any spelling, so they reach to the token that ends the turn.
3. If either step fails, the history was rewritten. The prompt stays as it was rendered, and starts a new branch.

This needs no knowledge of any model. Tokenising only the new text would save work, but would need a hook in each of
vLLM's renderers, and many tokenizers treat the start of a text specially.
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollq_schemas.codec.results import equal_rows
from rollq_schemas.episodes import checksum
from rollq_schemas.queue.conversations import StoredTurn
from rollq_schemas.results import Join, Mark, Tokens
from rollq_worker.engines.base import Tokenizer

# A tokenizer may merge the last tokens of a prompt with the start of the reply, so these are compared as text.
_TAIL = 8
# A branch's reason quotes both texts, and should fit in a line or two.
_SHOWN_CHARS = 40
# A template keeps or drops a passage as a whole, so its first lines tell which it has done.
_FIRST_LINES = 3
# In every API, an assistant's message holds its reasoning and its text under these names.
_PROSE = ("content", "text", "reasoning", "reasoning_content", "thinking")
_FIXED = "the history has other tokens, and a prompt of token ids, or with audio or video, must keep its own"


def join(
    rendered: Tokens, earlier: StoredTurn | None, tokenizer: Tokenizer | None, *, echoes: bool, body: Any = None
) -> tuple[Tokens, Join]:
    """The prompt, and how it stands to the earlier turn. Without a tokenizer, the rendered prompt stays as it is.

    With `echoes`, the agent has sent the reply back in the request's `body`, so a new spelling is not a new reply.
    """
    prompt, rewritten = rendered, None
    shared = 0 if earlier is None else equal_rows(earlier.token_ids, rendered)
    if earlier is not None and shared < len(earlier.token_ids):
        rest = _FIXED if tokenizer is None else _rest(rendered, earlier, tokenizer, echoes, body)
        if isinstance(rest, str):
            rewritten = rest
        else:
            prompt, shared = np.concatenate([earlier.token_ids, rest]), len(earlier.token_ids)
    tail = equal_rows(rendered[::-1][:_TAIL], prompt[::-1][:_TAIL])
    mark = Mark(len(rendered) - tail, checksum(rendered[: len(rendered) - tail]), tail)
    return prompt, Join(shared=shared, mark=mark, rewritten=rewritten)


def _rest(rendered: Tokens, earlier: StoredTurn, tokenizer: Tokenizer, echoes: bool, body: Any) -> Tokens | str:
    """The tokens that follow the earlier reply, or else where the template departs from the earlier turn."""
    mark, decode = earlier.join.mark, tokenizer.decode
    if mark is None or checksum(rendered[: mark.length]) != mark.checksum:
        return f"the chat template rewrites history{_first_difference(earlier.token_ids, rendered, tokenizer)}"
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
        if count := _end_of_tool_calls(earlier, ours, new, tokenizer, body):
            return rendered[mark.length + count :]
    return f"the chat template or the engine's parser rewrites the reply{_difference(sampled, text)}"


def _end_of_tool_calls(
    earlier: StoredTurn, ours: list[int], new: list[int], tokenizer: Tokenizer, body: Any
) -> int | None:
    """How many of the `new` tokens are the template's form of `ours`, if the two differ only in their tool calls."""
    decode, messages = tokenizer.decode, _assistants_messages(body)
    ends = [index + 1 for index, token in enumerate(new) if token == ours[-1]][ours.count(ours[-1]) - 1 :]
    # Arguments that quote the stop token would seem to end the turn.
    if not earlier.ends_in_a_stop_token or not ends or decode(ours[-1:]) in str(messages):
        return None
    theirs = new[: ends[0]]
    # If the template ends the turn in another way, this has run on into the next messages, past their special tokens.
    if any(map(tokenizer.is_special, Counter(theirs) - Counter(ours))):
        return None
    had, has, prompt_end = decode(ours), decode(theirs), decode(ours[: -earlier.sampled])
    names = [name for name in _strings(messages, ("name",)) if name in had]
    lines = [line for text in _strings(messages, _PROSE) for line in _lines(text)[:_FIRST_LINES]]
    keeps_all = all(has.count(part) >= had.count(part) for part in {*names, *lines})
    return len(theirs) if names and keeps_all and _match(prompt_end, has)[0] == len(prompt_end) else None


def _assistants_messages(body: Any) -> list[dict[str, Any]]:
    # If the reasoning was kept from the agent, then the messages cannot show whether the model would lose any.
    if not isinstance(body, dict) or body.get("include_reasoning") is False:
        return []
    items = [item for field in body.values() if isinstance(field, list) for item in field if isinstance(item, dict)]
    return [one for one in items if one.get("role") == "assistant" or one.get("type") in ("reasoning", "function_call")]


def _strings(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    """The strings that `value` holds under these names, at any depth outside the arguments of tool calls."""
    for item in value if isinstance(value, list) else ():
        yield from _strings(item, names)
    for name, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, str) and name in names:
            yield item
        elif name not in ("arguments", "input"):
            yield from _strings(item, names)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _match(ours: str, theirs: str) -> tuple[int, int]:
    """How far the two read the same, apart from white space and broken characters."""
    at = to = 0
    while at < len(ours):
        if ours[at] == theirs[to : to + 1]:
            at, to = at + 1, to + 1
        elif _is_ignored(ours[at]):
            at += 1
        elif _is_ignored(theirs[to : to + 1]):
            to += 1
        else:
            break
    return at, to


def _is_ignored(character: str) -> bool:
    return character.isspace() or character == "\N{REPLACEMENT CHARACTER}"


def _tokens_from(end: int, text: str, tokens: list[int], tokenizer: Tokenizer) -> Tokens:
    """The tokens of `text[end:]`. They are taken from `tokens`, except where one of those spans the cut."""
    decode = tokenizer.decode
    count = bisect.bisect_right(range(1, len(tokens) + 1), end, key=lambda count: len(decode(tokens[:count])))
    while (head := decode(tokens[:count])) != text[: max(end, len(head))] and count < len(tokens):
        count += 1
    between = tokenizer.encode(head[end:]) if len(head) > end else []
    return np.array([*between, *tokens[count:]], np.int32)


def _first_difference(row: Tokens, rendered: Tokens, tokenizer: Tokenizer) -> str:
    """An agent may rewrite a long history at every turn, so this decodes no more than it must."""
    start, size = max(0, equal_rows(row, rendered) - _SHOWN_CHARS), 8 * _SHOWN_CHARS
    while True:
        ours, theirs = (tokenizer.decode(tokens[start : start + size].tolist()) for tokens in (row, rendered))
        at, to = _match(ours, theirs)
        if min(len(ours) - at, len(theirs) - to) > _SHOWN_CHARS or start + size >= max(len(row), len(rendered)):
            return _difference(ours, theirs)
        size *= 4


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
