"""How evenly `pack` shares a batch among ranks, beside giving each rank every n-th group."""

import numpy as np

from benchmarks.harness import Timer, sized, spread
from rollq import pack
from tests.support.batches import made_up

GROUP, MAX_TOKENS, ROUNDS = 8, 16384, sized(10, 1)
GROUPS_BY_RANKS = sized({2: 16, 8: 64, 64: 512}, {2: 16})
# A prompt's mean length is log-normal, and so is each of its samples around that mean.
PROMPT, MEDIAN, SIGMA_BETWEEN, SIGMA_WITHIN = 200, 1000, 0.9, 0.45


def long_tailed(count, chance):
    means = chance.lognormal(np.log(MEDIAN), SIGMA_BETWEEN, (count, 1))
    lengths = (means * chance.lognormal(0, SIGMA_WITHIN, (count, GROUP))).clip(1, MAX_TOKENS - PROMPT).astype(int)
    return [made_up(np.zeros(PROMPT), *map(np.zeros, group)) for group in lengths], lengths + PROMPT


async def packing():
    """Groups of 8 with long-tailed lengths, in micro-batches of at most 16,384 tokens."""
    for ranks, count in GROUPS_BY_RANKS.items():
        figures = []
        for number in range(ROUNDS):
            groups, lengths = long_tailed(count, np.random.default_rng([ranks, number]))
            with Timer() as timer:
                (shares := pack(groups, ranks=ranks, max_tokens=MAX_TOKENS))[0]
            loads = np.array([[micro.input_ids.size for micro in share] for share in shares])
            ours, strided = loads.sum(1), [lengths[rank::ranks].sum() for rank in range(ranks)]
            figures.append(
                {
                    "most / fewest tokens, pack (target 1.02)": ours.max() / ours.min(),
                    "most / fewest tokens, ids[rank::world]": max(strided) / min(strided),
                    "each step's fullest micro-batch / the mean": loads.max(0).sum() / ours.mean(),
                    "steps / the lower bound": loads.shape[1] / np.ceil(lengths.sum() / (ranks * MAX_TOKENS)),
                    "milliseconds to plan, and to build one rank": 1000 * timer.seconds,
                }
            )
        for name in figures[0]:
            yield f"{ranks} ranks, {count * GROUP} sequences, {name}", spread([one[name] for one in figures], 4)
