"""A batch as packed micro-batches for the ranks of a data-parallel trainer."""

import functools
import logging
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollq.episodes.rows import Branch
from rollq.episodes.sequences import Group, Row, contents_of
from rollq.training.balancing import plan
from rollq.training.collate import Tensors, tensors_of
from rollq.training.model_inputs import Layout
from rollq.training.vision import blank_image
from rollq_schemas.results import Scores

_say_once = functools.cache(logging.getLogger("rollq").warning)


class Shares(Sequence[list[Tensors]]):
    """Each rank's micro-batches, which are built when they are asked for."""

    def __init__(self, rows: list[list[list[Row]]], build: Callable[[list[Row]], Tensors]) -> None:
        self._rows, self._build = rows, build

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rank: Any) -> Any:
        if isinstance(rank, slice):
            return Shares(self._rows[rank], self._build)
        if not -len(self) <= rank < len(self):
            raise IndexError(f"there is no rank {rank} among ranks={len(self)}")
        return [self._build(rows) for rows in self._rows[rank]]


def pack(
    groups: Iterable[Group],
    *,
    ranks: int = 1,
    max_tokens: int,
    processor: Any = None,
    scores: Mapping[str, Sequence[Scores]] | None = None,
    device: Any = None,
) -> Sequence[list[Tensors]]:
    """For each rank, equally many packed micro-batches of at most `max_tokens` tokens, balanced by their tokens.

    The sequences and the other arguments are those of `collate`. The same groups give the same plan in every process.
    A micro-batch that would be empty holds a filler, which has no loss and the `index` -1. If transformers
    may not keep the model's packed sequences apart, each gets a micro-batch of its own.
    """
    for name, value in (("ranks", ranks), ("max_tokens", max_tokens)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    contents = contents_of(groups, scores, processor)
    rows, filler = contents.rows, Row(Branch(token_ids=np.zeros(min(2, max_tokens), np.int32)))
    has_images = any(row.images for row in rows)
    # A rank that skipped the image encoder would leave the others waiting for its shard of that encoder.
    needs_images = ranks > 1 and has_images
    if has_images:
        filler = Row(blank_image(processor))
    reserve = len(filler.branch.token_ids) if needs_images and not all(row.images for row in rows) else 0
    lengths = [len(row.branch.token_ids) for row in rows]
    for row, length in zip(rows, lengths, strict=True):
        if length + (extra := 0 if row.images else reserve) > max_tokens:
            blank = f" and needs {extra} more for a blank image" if extra else ""
            raise ValueError(
                f"{row.name} has {length:,} tokens{blank}, and max_tokens is {max_tokens:,}; "
                "raise max_tokens, sample fewer tokens, or leave its group out"
            )

    def rows_at(indices: list[int]) -> list[Row]:
        own = [rows[index] for index in indices]
        is_complete = any(row.images for row in own) if needs_images else bool(own)
        return own if is_complete else [*own, filler]

    limit = max(1, max_tokens - reserve)
    # A sequence with images needs no reserve, so it may be longer than the limit. It then fills a micro-batch.
    lengths = [min(length, limit) for length in lengths]
    if not Layout.of([filler], filler.branch.token_ids[None], contents, processor, is_packed=True).can_share_rows:
        _say_once("%s is not sure to keep packed sequences apart, so each gets a micro-batch", contents.model_type)
        # Each sequence then takes more than half of a micro-batch, so it stays alone.
        lengths, limit = [length + limit for length in lengths], 2 * limit
    shares = plan(lengths, ranks, limit)
    return Shares(
        [[rows_at(indices) for indices in share] for share in shares],
        lambda own: tensors_of(own, contents, pad_id=0, padding="packed", processor=processor).to(device),
    )
