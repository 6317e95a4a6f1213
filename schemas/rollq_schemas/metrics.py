"""A queue's Prometheus metrics, which every worker and every gateway exports."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollq_schemas.diagnosis import CAUSES, queue_problems, wanted_workers, worker_problems
from rollq_schemas.results import TERMINAL_STATES
from rollq_schemas.status import QueueStatus


def single(name: str, meaning: str, labels: dict[str, str], value: float | None, *, counts: bool = False) -> Metric:
    family = (CounterMetricFamily if counts else GaugeMetricFamily)(f"rollq_{name}", meaning, labels=list(labels))
    if value is not None:
        family.add_metric(list(labels.values()), float(value))
    return family


def split_by(label: str, name: str, meaning: str, labels: dict[str, str], values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"rollq_{name}", meaning, labels=[*labels, label])
    for part, value in values.items():
        family.add_metric([*labels.values(), part], value)
    return family


def of_queue(queue: QueueStatus) -> Iterator[Metric]:
    labels = {"queue": queue.queue}
    jobs = {state: getattr(queue, state) for state in ("queued", "running", *TERMINAL_STATES)}
    yield split_by("state", "queue_jobs", "Jobs by state; ended ones for as long as they are retained.", labels, jobs)
    episodes = {"open": queue.open_episodes, "ended": queue.ended_episodes}
    yield split_by("state", "queue_episodes", "Episodes that their trainer has yet to receive.", labels, episodes)
    found = Counter(problem.cause for problem in (*queue_problems(queue), *worker_problems(queue)))
    causes = {str(cause): found[cause] for cause in CAUSES}
    yield split_by("cause", "queue_problems", "What `rollq status` finds wrong, by its cause.", labels, causes)
    yield single("queue_tokens", "Output tokens of all results.", labels, queue.tokens, counts=True)
    is_held = queue.paused or queue.asleep or queue.unread_bytes > queue.settings.result_budget
    backlog = queue.running + (0 if is_held else queue.queued)
    for name, meaning, value in (
        ("wanted_workers", "How many workers the present work could keep busy. Scale on this.", wanted_workers(queue)),
        ("backlog_jobs", "Running jobs, and queued ones unless the queue is held.", backlog),
        ("blocked", "Whether jobs wait and nothing can start.", bool(queue.queued and queue.obstacle)),
        ("paused", "Whether the queue is paused or asleep.", queue.paused or queue.asleep),
        ("workers", "Live workers.", len(queue.workers)),
        ("pinned_workers", "Those that a pin keeps at a version.", sum(bool(w.pin) for w in queue.workers)),
        ("weights_version", "The wanted version.", queue.version),
        ("update_refused", "Whether every worker refused the newest weights.", queue.refusal is not None),
        ("unread_bytes", "Results that nobody has read.", queue.unread_bytes),
        ("backlog_bytes", "Unfinished jobs and their checkpoints.", queue.backlog_bytes),
        ("episode_bytes", "Episodes that their trainer has yet to receive.", queue.episode_bytes),
        ("result_budget_bytes", "Unread results past this stop claims.", queue.settings.result_budget),
        ("redis_replicas", "The replicas of Redis that are in sync.", queue.redis.replicas),
    ):
        yield single(f"queue_{name}", meaning, labels, value)
    # A frozen worker cannot report on itself, so every process names those that lag.
    meaning = "1 for each worker that lacks weights that others have, is silent or is slow."
    lagging = GaugeMetricFamily("rollq_queue_lagging_worker", meaning, labels=["queue", "id", "state"])
    for worker in (worker for worker in queue.workers if worker.lag or worker.slowness):
        state = "silent" if worker.is_silent else worker.state if worker.lag else "slow"
        lagging.add_metric([queue.queue, worker.id, state], 1)
    yield lagging


def as_text(metrics: Iterable[Metric]) -> str:
    """Prometheus takes each name once, so the families of several queues are merged."""
    families: dict[str, Metric] = {}
    for metric in metrics:
        if (first := families.setdefault(metric.name, metric)) is not metric:
            first.samples += metric.samples

    class Scrape(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    return generate_latest(Scrape()).decode()
