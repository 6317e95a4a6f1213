"""Short names for a prompt and for its beginnings, by which jobs are scheduled. They never decide a result.

`prefix_hashes` is the one hash of a prefix. The queue routes by it, a worker chooses a data-parallel rank by it, and
the worker's count of its KV cache finds shared blocks by it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from rollq_schemas.jobs import Job
from rollq_schemas.results import Tokens

# This is about a thousand tokens, as ids or as text. A shorter prefix is not worth a wait for another worker.
_SHORTEST_PREFIX_BYTES = 4096
# With three powers of two, a shared part is noticed if it makes up a quarter of the prompt.
_PREFIXES = 3
PREFIX_IMBALANCE = 16
"""A prefix draws no more jobs to where it is cached than this many above others, so a common one still spreads."""
# These fields of an API request hold its prompt, in the order in which a template renders them.
_BODY_FIELDS = ("model", "tools", "instructions", "system", "messages", "input", "prompt", "token_ids")


class PromptKeys(NamedTuple):
    whole: str
    """Jobs with the same key make rollouts of much the same length. It is empty if nothing can be learned."""
    prefixes: list[str]


def prompt_keys(job: Job) -> PromptKeys:
    if job.turn is not None and job.turn.after is not None and not job.turn.whole:
        return PromptKeys("", [])  # The job holds only what its turn adds.
    content = _content(job)
    # The rollouts that `best_of` returns are not typical of those that it makes, and a scoring job makes none.
    whole = "" if job.best_of or job.scoring else xxhash.xxh3_64_hexdigest(content, job.sampling.max_tokens or 0)
    return PromptKeys(whole, prefix_keys(content, (job.adapter, job.cache_salt)))


def prefix_keys(content: bytes, salt: object = None) -> list[str]:
    """Keys of the whole and of its longest beginnings, longest first. Prompts share a key only under the same salt."""
    if len(content) < _SHORTEST_PREFIX_BYTES:
        return []
    # The beginnings end at powers of two, so that prompts of unlike lengths cut theirs at the same places.
    longest = 1 << (len(content) - 1).bit_length() - 1
    ends = [end for halvings in reversed(range(_PREFIXES)) if (end := longest >> halvings) >= _SHORTEST_PREFIX_BYTES]
    return [f"{key:016x}" for key in reversed(prefix_hashes(content, [*ends, len(content)], salt))]


def block_hashes(tokens: Tokens, block: int, salt: object) -> list[int]:
    """A hash of the prefix that ends with each whole block of tokens."""
    content = tokens.astype("<i4", copy=False).tobytes()
    return prefix_hashes(content, range(4 * block, len(content) + 1, 4 * block), salt)


def prefix_hashes(content: bytes, ends: Iterable[int], salt: object) -> list[int]:
    """A hash of `content[:end]` for each of the ascending `ends`, made in one pass."""
    state, view = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(repr(salt).encode())), memoryview(content)
    hashes, start = [], 0
    for end in ends:
        state.update(view[start:end])
        hashes.append(state.intdigest())
        start = end
    return hashes


def _content(job: Job) -> bytes:
    if job.request is None:
        return b"".join([*(job.images or ()), _as_bytes(job.tools), _as_bytes(job.prompt)])
    body = job.request.body
    return b"".join(_as_bytes(body.get(name)) for name in _BODY_FIELDS) if isinstance(body, dict) else b""


def _as_bytes(value: Any) -> bytes:
    """Values that begin alike give bytes that begin alike. An encoder would put a length in front."""
    match value:
        case bytes():
            return value
        case str():
            return value.encode(errors="replace")
        case dict():
            return b"".join(map(_as_bytes, value.values()))
        case [str() | dict() | list(), *_]:
            return b"\0".join(map(_as_bytes, value))
    return b"" if value is None else repr(value).encode()
