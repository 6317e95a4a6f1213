"""The simulated model: pure functions of prompt, seed, position and weights, for audits to recompute."""

import zlib
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rollq_schemas.results import Experts, Logprobs, Tokens, TopLogprobs
from rollq_worker.engines.base import Routing
from rollq_worker.engines.shards import NO_FILES, fingerprint

PRINTABLE = np.arange(32, 127, dtype=np.int32)

_ODD = 0x9E3779B97F4A7C15
_DRAWS = 2048
_ROWS_AT_ONCE = 4096


def _noise(key: tuple[int, ...], start: int, end: int) -> NDArray[np.uint32]:
    # The hash of a tuple of integers is the same in every process.
    mixed = np.arange(start, end, dtype=np.uint64)
    mixed += np.uint64(hash(key) % 2**64)
    mixed *= np.uint64(_ODD)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(_ODD)
    return (mixed >> np.uint64(32)).astype(np.uint32)


def weights(version: int, folder: Path | None = None) -> int:
    """The number that stands for a set of weights. Without a checkpoint's files it is just the version."""
    digest = NO_FILES if folder is None else fingerprint(folder)
    return version if digest == NO_FILES else version + (int(digest[:6], 16) << 32)


def stream(prompt: Tokens, seed: int, weights: int, adapter: int | None = None) -> tuple[int, ...]:
    """The key of one sample of one prompt under one set of weights."""
    return zlib.crc32(prompt.tobytes()), seed, weights, 0 if adapter is None else adapter + 1


# A position's draw mixes one entry of each of two rings, entered at points that the key chooses. So an
# output of any length costs a few array operations, and the engine's own work stays out of a queue's figures.
_RING = 65_536
_RINGS = [np.tile(_noise((ring,), 0, _RING) % _DRAWS, 2).astype(np.uint16) for ring in range(2)]
_PRINTABLE_OF_DRAW = np.resize(PRINTABLE, _DRAWS)
_LOGPROB_OF_DRAW = (_noise((2,), 0, _DRAWS) >> 16).astype(np.float32) * np.float32(-5 / 65_536)


def _draws(key: tuple[int, ...], start: int, count: int) -> NDArray[np.intp]:
    entry = hash(key) * _ODD >> 32
    first, second = (entry + start) % _RING, (entry // _RING + start) % _RING
    length = min(count, _RING)
    draws = (_RINGS[0][first : first + length] ^ _RINGS[1][second : second + length]).astype(np.intp)
    return draws if count == length else np.resize(draws, count)


def sample(key: tuple[int, ...], start: int, end: int, alphabet: Tokens = PRINTABLE) -> tuple[Tokens, Logprobs]:
    """Output tokens `start` to `end`."""
    draws = _draws(key, start, max(0, end - start))
    tokens = _PRINTABLE_OF_DRAW.take(draws) if alphabet is PRINTABLE else alphabet.take(draws * len(alphabet) // _DRAWS)
    return tokens, _LOGPROB_OF_DRAW.take(draws)


@cache
def _experts_from_first(experts: int, top_k: int) -> Experts:
    rows = (np.arange(experts)[:, None] + np.arange(top_k)) % experts
    return rows.astype(np.uint8 if experts <= 256 else np.uint16)


def route(key: tuple[int, ...], routing: Routing, start: int, end: int) -> Experts:
    """Expert rows `start` to `end`. They ignore the seed, so a group's prompt rows are equal."""
    return _route((key[0], *key[2:]), *routing[:3], start, end)


def route_prompt(key: tuple[int, ...], routing: Routing, start: int, end: int) -> Experts:
    """As `route`, but the samples of a group, which end one after another, compute these rows once."""
    return _last_routes((key[0], *key[2:]), *routing[:3], start, end)


def _route(key: tuple[int, ...], layers: int, top_k: int, experts: int, start: int, end: int) -> Experts:
    choices = _experts_from_first(experts, top_k)
    rows = np.empty((max(0, end - start), layers, top_k), choices.dtype)
    for at in range(start, end, _ROWS_AT_ONCE):
        first = _noise(key, at * layers, min(at + _ROWS_AT_ONCE, end) * layers) % experts
        rows[at - start : at - start + _ROWS_AT_ONCE] = choices.take(first.reshape(-1, layers), 0)
    return rows


_last_routes = lru_cache(maxsize=1)(_route)


def likeliest(tokens: Tokens, logprobs: Logprobs, k: int) -> TopLogprobs:
    """The sampled token is the likeliest, and the ids after it follow."""
    places = np.arange(k, dtype=np.int32)
    return TopLogprobs(tokens[:, None] + places, logprobs[:, None] - places.astype(np.float32))


def score(tokens: Tokens, weights: int) -> Logprobs:
    """The logprob of each token after the first."""
    return sample(stream(tokens, 0, weights), 1, len(tokens))[1]
