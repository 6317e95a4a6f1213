"""The seconds that a batch would take on the simulated fleet under schedules that cost nothing. All computed."""

WORKERS, SLOTS = 16, 32
STEP_MS, SAMPLE_MS = 10.0, 0.1


def seconds_alone(lengths):
    """One engine working through `lengths` in order, with no queue at all."""
    waiting, running, seconds = list(lengths)[::-1], [], 0.0
    while waiting or running:
        while waiting and len(running) < SLOTS:
            running.append(waiting.pop())
        steps = min(running)
        seconds += steps * (STEP_MS + SAMPLE_MS * len(running)) / 1000
        running = [left - steps for left in running if left > steps]
    return seconds


def lower_bound(lengths):
    """Every slot busy to the end, or the longest rollout alone on an engine."""
    return max(lengths.sum() / WORKERS * (STEP_MS / SLOTS + SAMPLE_MS), lengths.max() * (STEP_MS + SAMPLE_MS)) / 1000


def ideal_queue(lengths):
    """A queue that costs nothing and, like any real one, does not know the lengths in advance."""
    waiting, engines = list(lengths)[::-1], [[0.0, []] for _ in range(WORKERS)]
    finished = 0.0
    while engines:
        engine = min(engines, key=lambda engine: engine[0])
        while waiting and len(engine[1]) < SLOTS:
            engine[1].append(waiting.pop())
        engine[0] += (STEP_MS + SAMPLE_MS * len(engine[1])) / 1000
        engine[1], finished = [left - 1 for left in engine[1] if left > 1], max(finished, engine[0])
        engines = [engine for engine in engines if engine[1] or waiting]
    return finished


def ideal_migration(lengths):
    """That queue, with running rollouts also spread evenly at every step, at no cost in prefill."""
    waiting, running, seconds = list(lengths)[::-1], [], 0.0
    while waiting or running:
        while waiting and len(running) < WORKERS * SLOTS:
            running.append(waiting.pop())
        seconds += (STEP_MS + SAMPLE_MS * len(running) / WORKERS) / 1000
        running = [left - 1 for left in running if left > 1]
    return seconds


def even_split(lengths):
    return max(seconds_alone(lengths[at::WORKERS]) for at in range(WORKERS))


def ideal_time_slicing(lengths):
    """All rollouts take turns, a token each, so that no long one starts late. Again no prefill is counted."""
    unfinished = [int((lengths > done).sum()) for done in range(lengths.max())]
    return sum(max(1, n / (WORKERS * SLOTS)) * STEP_MS + SAMPLE_MS * n / WORKERS for n in unfinished) / 1000


COMPUTED = {
    "even split": even_split,
    "ideal queue": ideal_queue,
    "ideal migration": ideal_migration,
    "ideal time slicing": ideal_time_slicing,
}
