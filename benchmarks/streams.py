"""What a stream's mix and its grading cost the trainer, on simulated workers. A step sleeps, and blocks the loop."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import ROOT, Timer, alternate, bench, ratios, sized, spread
from rollq import Job, RolloutStream, Sampling

CHECKPOINT = ROOT / "tests/support/checkpoint"
STEPS, STEP_SECONDS, BATCH, TOKEN_MS = sized(40, 3), sized(0.2, 0.02), 8, 10
TOKENS_A_STEP = round(STEP_SECONDS * 1000 / TOKEN_MS)


def jobs(*lengths):
    for index, length in enumerate(itertools.cycle(lengths)):
        yield Job(prompt=[1, index % 200], sampling=Sampling(max_tokens=length, ignore_eos=True), meta=length)


async def train(b, stream, steps, before_step=lambda groups: None):
    """The groups of all steps, the seconds of the run, and those for which the trainer waited between steps."""
    trained, waited, version = [], 0, (await b.client.status()).version or 0
    with Timer() as run:
        for step in range(1, steps + 1):
            with Timer() as wait:
                before_step(groups := await anext(stream))
            trained, waited = trained + groups, waited + wait.seconds * (step > 1)
            time.sleep(STEP_SECONDS)
            await b.client.update_weights(version + step, CHECKPOINT, mode="interrupt")
    await stream.close()
    return trained, run.seconds, waited


async def mix():
    """Every other task takes 15 steps' time, and the trainer publishes after each step."""
    async with bench() as b:
        await b.workers(1, slots=128, sim_step_ms=TOKEN_MS)
        for bound, on_stale in itertools.product(sized((1, 4, 8), (1,)), ("wait", "drop")):
            source = jobs(1, 15 * TOKENS_A_STEP)
            stream = RolloutStream(b.client, source, batch_size=BATCH, max_staleness=bound, on_stale=on_stale)
            groups, seconds, _ = await train(b, stream, STEPS)
            slow, again = sum(group.meta > 1 for group in groups) / len(groups), stream.metrics()["rollq/reruns"]
            figures = f"{slow:.1%} slow tasks, {stream.dropped['stale']} stale drops, {again} reruns"
            yield f"max_staleness={bound}, {on_stale}", f"{figures}, {STEPS / seconds:.2f} steps a second"


def grade(group):
    time.sleep(STEP_SECONDS)
    return [1.0]


async def grading():
    """Each group's grading takes as long as a step. The peer grades a batch's groups at once, before the step."""
    # The slow fleet takes two steps' time for a batch, so the trainer waits even without grading.
    fleets = {"slow fleet": (BATCH, 2 * TOKENS_A_STEP), "fast fleet": (8 * BATCH, max(1, TOKENS_A_STEP // 4))}
    for name, (slots, length) in fleets.items():
        async with bench() as b:
            await b.workers(1, slots=slots, sim_step_ms=TOKEN_MS)

            def side(*before_step, b=b, length=length, **options):
                def run(_):
                    stream = RolloutStream(b.client, jobs(length), batch_size=BATCH, max_staleness=2, **options)
                    return train(b, stream, sized(20, 3), *before_step)

                return run

            with ThreadPoolExecutor(BATCH) as pool:
                by_hand = side(lambda groups, pool=pool: list(pool.map(grade, groups)))
                runs = await alternate({"none": side(), "reward=": side(reward=grade), "by hand": by_hand}, 3, 0, False)
        waits, times = ({way: [one[at] for one in runs[way]] for way in runs} for at in (2, 1))
        yield f"{name}, seconds waited without grading", f"{spread(waits['none'])} of {spread(times['none'])}"
        for way in ("reward=", "by hand"):
            yield f"{name}, {way} / no grading, the wait", spread(ratios(waits[way], waits["none"]))
            yield f"{name}, {way} / no grading, the run", spread(ratios(times[way], times["none"]))
