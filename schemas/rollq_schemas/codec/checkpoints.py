"""Checkpoints: what each sample of a running job has gained since the one before."""

from collections.abc import Sequence

import msgspec

from rollq_schemas.codec.envelope import Buffer, Payload, kind_of, seal, seal_in_parts, unseal
from rollq_schemas.codec.results import Size, StoredRollout, pack_rollouts, unpack_rollouts
from rollq_schemas.results import Rollout


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a tail goes. It replaces all that follows that position, so storing it twice is harmless."""

    sample: Size
    chain: str
    """A name that is new each time the sample starts from nothing, so that two tries are never joined."""
    token_start: Size
    row_start: Size
    lineage: str
    """The lineage of the weights that made the last token."""
    adapter: tuple[str, int] | None = None
    """Its weights id and version."""
    prompt: str = ""
    """The checksum of the prompt, since the next worker renders it again."""
    steps: list[Size] = []
    """For a streamed API request, the counts of tokens at which further events of the response were written."""


Tail = tuple[Position, Rollout]
"""The rollout's per-token arrays and experts start at the position. Its other fields are whole."""


class _StoredCheckpoint(msgspec.Struct):
    places: list[Position]
    tails: list[StoredRollout]


_decode = msgspec.msgpack.Decoder(_StoredCheckpoint).decode


def encode_checkpoint(tails: Sequence[Tail], prompt_rows: int) -> Payload:
    stored = pack_rollouts([rollout for _, rollout in tails], prompt_rows)
    return seal_in_parts("checkpoint", _StoredCheckpoint([position for position, _ in tails], stored))


def decode_checkpoint(payload: Buffer) -> list[Tail]:
    return unseal("checkpoint", payload, _unpack)


def _unpack(body: msgspec.Raw) -> list[Tail]:
    stored = _decode(body)
    return list(zip(stored.places, unpack_rollouts(stored.tails), strict=True))


_decode_chunk = msgspec.msgpack.Decoder(tuple[Size, bytes]).decode


def encode_chunk(offset: int, data: bytes) -> bytes:
    """The checkpoint of a streamed API request: bytes of its response from `offset`."""
    return seal("chunk", (offset, data))


def is_chunk(payload: Buffer) -> bool:
    """An API request also has checkpoints of its samples, as any job does."""
    return kind_of(payload) == "chunk"


def decode_chunk(payload: Buffer) -> tuple[int, bytes]:
    return unseal("chunk", payload, _decode_chunk)
