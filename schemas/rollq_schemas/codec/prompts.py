"""Short names for a prompt and for its beginnings, by which jobs are scheduled. They never decide a result."""

from typing import Any, NamedTuple

import xxhash

from rollq_schemas.jobs import Job

# This is about a thousand tokens, as ids or as text. A shorter prefix is not worth a wait for another worker.
_SHORTEST_PREFIX_BYTES = 4096
_PREFIXES = 3
# These fields of an API request hold its prompt, in the order in which a template renders them.
_BODY_FIELDS = ("model", "tools", "instructions", "system", "messages", "input", "prompt", "token_ids")


class PromptKeys(NamedTuple):
    whole: str
    """Jobs with the same key make rollouts of much the same length. It is empty if nothing can be learned."""
    prefixes: list[str]
    """Keys of the whole prompt and of its longest beginnings, longest first."""


def prompt_keys(job: Job) -> PromptKeys:
    if job.turn is not None and job.turn.after is not None and not job.turn.whole:
        return PromptKeys("", [])  # The job holds only what its turn adds.
    content = memoryview(_content(job))
    # The rollouts that `best_of` returns are not typical of those that it makes.
    whole = "" if job.best_of else xxhash.xxh3_64_hexdigest(content, job.sampling.max_tokens or 0)
    return PromptKeys(whole, _prefix_keys(job, content))


def _prefix_keys(job: Job, content: memoryview) -> list[str]:
    """The beginnings end at powers of two, so that prompts of unlike lengths cut theirs at the same places."""
    if len(content) < _SHORTEST_PREFIX_BYTES:
        return []
    longest = 1 << (len(content) - 1).bit_length() - 1
    ends = [len(content), *(longest >> halvings for halvings in range(_PREFIXES))]
    seed = xxhash.xxh3_64_intdigest(repr((job.adapter, job.cache_salt)).encode())
    return [xxhash.xxh3_64_hexdigest(content[:end], seed) for end in ends if end >= _SHORTEST_PREFIX_BYTES]


def _content(job: Job) -> bytes:
    if job.request is None:
        return _as_bytes(job.tools) + _as_bytes(job.prompt)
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
