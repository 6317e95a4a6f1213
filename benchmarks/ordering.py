"""What starting the long rollouts first saves of a batch's time, on simulated workers."""

from collections import defaultdict

import numpy as np

from benchmarks.harness import Timer, bench, ratios, sized, spread
from rollq import Job, Sampling
from rollq_worker.engines.sim.engine import SimEngine

WORKERS, SLOTS, GROUP, LONGEST = sized((16, 32, 8, 600), (1, 16, 8, 50))
# These are the rounds by the rollouts a slot. A small batch depends more on chance.
ROUNDS = sized({4: 8, 12: 4}, {4: 1, 12: 1})
# A prompt's mean length is log-normal, and so is each of its samples around that mean.
MEDIAN, SIGMA_BETWEEN, SIGMA_WITHIN = 60, 0.9, 0.45


class ByPrompt(SimEngine):
    """A prompt's first token is its mean length. The queue sees only the cap, as it does in a real run."""

    async def start(self, request):
        factor = np.random.default_rng(request.seed).lognormal(-(SIGMA_WITHIN**2) / 2, SIGMA_WITHIN)
        length = int(np.clip(request.prompt[0] * factor, 1, request.max_tokens))
        return await super().start(request._replace(max_tokens=length))


async def tail():
    """Groups of 8 with heavy-tailed lengths on 16 workers, in their second epoch."""
    async with bench() as b:
        for _ in range(WORKERS):
            await b.fleet.start(ByPrompt, slots=SLOTS, sim_step_ms=5, sim_sample_ms=0.05)

        async def epoch(means, data_set, seed, hints=False):
            """The lengths depend on `seed` alone, and the queue knows the prompts of a `data_set` that it has run."""
            jobs = [
                Job(
                    prompt=[mean, at, *data_set],
                    n=GROUP,
                    sampling=Sampling(max_tokens=LONGEST, seed=seed * len(means) + at),
                    expected_tokens=mean if hints else None,
                )
                for at, mean in enumerate(means)
            ]
            with Timer() as timer:
                results = await (await b.client.submit(jobs)).results()
            assert {result.status for result in results} == {"done"}
            return timer.seconds

        for depth, rounds in ROUNDS.items():
            seconds = defaultdict(list)
            for number in range(rounds):
                count, random = depth * WORKERS * SLOTS // GROUP, np.random.default_rng([depth, number])
                means = np.ceil(random.lognormal(np.log(MEDIAN), SIGMA_BETWEEN, count)).astype(int).tolist()
                await epoch(means, (depth, number, 0), 2 * number)
                seconds["rollq"].append(await epoch(means, (depth, number, 0), 2 * number + 1))
                seconds["in order"].append(await epoch(means, (depth, number, 1), 2 * number + 1))
                seconds["oracle"].append(await epoch(means, (depth, number, 2), 2 * number + 1, hints=True))
            for name in ("rollq", "oracle"):
                yield (
                    f"{depth} a slot, {name} / first come, first served",
                    spread(ratios(seconds[name], seconds["in order"])),
                )
            ours, best = (np.subtract(seconds["in order"], seconds[name]) for name in ("rollq", "oracle"))
            yield f"{depth} a slot, share of the oracle's gain", f"{ours.sum() / best.sum():.2f}; {spread(ours / best)}"
