"""What a queue and its workers report."""

from typing import Literal

from msgspec import Struct

from rollq_schemas.engine_config import EngineConfig
from rollq_schemas.text import listing

# Workers of two releases never share a queue. Every release has the same package version, so this number tells them
# apart. Raise it after each release. The first two releases report none.
RELEASE = 3

WorkerState = Literal[
    "starting",
    "serving",
    "fetching",
    "draining",
    "loading",
    "receiving",
    "paused",
    "asleep",
    "needs_weights",
    "restarting",
    "halted",
    "stopping",
]
# The status of a weight version.
Fate = Literal["pending", "in_force", "refused", "replaced", "undone"]


class UpdateCost(Struct, frozen=True, kw_only=True):
    """What it took to get a weight version into an engine."""

    bytes: int = 0
    fetch_seconds: float = 0.0
    """Downloading, patching and checking, while the engine runs on."""
    wait_seconds: float = 0.0
    """From then until the engine could stop, which is mostly draining."""
    load_seconds: float = 0.0
    """The engine stood still."""


class PublicationStatus(UpdateCost, frozen=True, kw_only=True):
    """An entry of a queue's history. The bytes are those of all its `workers`, and each time is the slowest one's."""

    version: int
    weights_id: str
    adapter: str | None = None
    fate: Fate
    kind: Literal["start", "checkpoint", "delta", "transfer"]
    published_at: float = 0.0
    source: str | None = None
    stamp: str | None = None
    """Versions with the same stamp have the same weights."""
    workers: int = 0
    """How many have loaded it."""
    reasons: dict[str, str] = {}
    """Why some of the workers refused it, if all did."""


class CacheStatus(Struct, frozen=True, kw_only=True):
    """A worker's prefix cache, in tokens. The counts of prefill run from the start of its engine."""

    capacity: int = 0
    held: int = 0
    """What its jobs need, and what it keeps for conversations that are between two turns."""
    waiting: int = 0
    """Jobs that it holds back until the cache has room."""
    sessions: int = 0
    """The conversations that it keeps room for."""
    prefill_tokens: int = 0
    recomputed_tokens: int = 0
    """The part of the prefill that had been computed before, here or for an earlier turn elsewhere."""


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """A worker's last heartbeat."""

    id: str
    state: WorkerState
    release: int = 0
    """The `RELEASE` of its rollq."""
    detail: str | None = None
    """Why it takes no jobs, or fewer than it could, where the state alone does not say."""
    epoch: int = -1
    """The change of the control record that it has acted on."""
    version: int | None = None
    weights_id: str | None = None
    adapters: dict[str, str] = {}
    """The weights id of each loaded adapter."""
    busy_adapters: list[str] = []
    """The adapters of its running jobs."""
    refused: dict[str, str] = {}
    """Why it would not load a weights id."""
    refusal_codes: dict[str, str] = {}
    """The error code of each of those refusals that has one."""
    sources: list[str] = []
    """The checkpoints that it holds or is about to load, and the one that its engine would restart from."""
    slots: int = 0
    running: int = 0
    """Samples in the engine."""
    jobs: int = 0
    """Jobs that it holds, running or not."""
    frozen: bool = False
    """Whether those samples stand still."""
    tokens_per_second: float = 0.0
    slowness: float | None = None
    """If it is slow, at least how many times longer a step takes it than most other workers."""
    kv_usage: float | None = None
    cache: CacheStatus | None = None
    model_names: list[str] = []
    """What an API request may call the model."""
    parallel: dict[str, int] = {}
    no_experts: str | None = None
    """Why its rollouts come without experts."""
    can_sleep: bool = True
    has_lora: bool = True
    """Whether it can load adapters."""
    traits: dict[str, str] = {}
    """Its `engine_config`, as it is stored and shown."""
    unfit: str | None = None
    """Why it is unhealthy: its rollouts would be wrong, or unlike the other workers'. It takes no jobs meanwhile."""
    hampered: bool = False
    """Whether it is only degraded, and takes jobs in spite of its `detail`."""
    last_update: UpdateCost | None = None
    pin: str | None = None
    """The pin that keeps it at its version. It then takes only that pin's jobs."""
    is_silent: bool = False
    """Whether its heartbeats have stopped, although its lease has yet to end."""
    lag: str | None = None
    """Which weights it lacks that other workers have, and why, or that it is silent."""

    @property
    def engine_config(self) -> EngineConfig | None:
        """None while its engine starts."""
        return EngineConfig.from_traits(self.traits)


class QueueSettings(Struct, frozen=True, kw_only=True):
    """Limits that all clients and workers of a queue share."""

    retention: float = 86_400.0
    """Seconds for which a job's id and result are kept once the result has been read."""
    max_queued: int = 2_000_000
    """Jobs that may wait before `submit` does."""
    result_budget: int = 2 * 1024**3
    """Bytes that ended jobs hold in Redis and the store. Past it, read ones are dropped and unread ones stop claims.

    New episodes wait while those that no trainer has received yet would outgrow it.
    """
    backlog_budget: int = 4 * 1024**3
    """Bytes of unfinished jobs and their checkpoints, past which `submit` waits."""
    max_retained: int = 100_000
    """Jobs that are remembered after their results were read."""


class TagCounts(Struct, frozen=True):
    queued: int
    running: int


class RedisStatus(Struct, frozen=True, kw_only=True):
    """The defaults also stand for what a server hides."""

    replicas: int = 0
    """Those that are in sync."""
    lacks_replica: bool = False
    """It has had one within the last hour, and has none now."""
    maxmemory: int = 0
    is_full: bool = False
    seconds_since_loss: float | None = None
    """How long ago a client last found that Redis had lost writes."""


class QueueStatus(Struct, frozen=True, kw_only=True):
    """A queue at one moment. The counts of terminal states cover the jobs that are still retained."""

    queue: str
    queued: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    expired: int = 0
    tokens: int = 0
    """Output tokens of all results so far."""
    unread_bytes: int = 0
    paused: bool = False
    asleep: bool = False
    model: str | None = None
    version: int | None = None
    """The wanted version of the weights."""
    weights_id: str | None = None
    adapters: dict[str, int] = {}
    """The wanted version of each adapter."""
    paused_adapters: list[str] = []
    tags: dict[str, TagCounts] = {}
    groups: list[str] = []
    """The consumer groups. Each holds every result until it acknowledges it."""
    workers: list[WorkerStatus] = []
    settings: QueueSettings = QueueSettings()
    held_back: bool = False
    """Whether some waiting jobs need a later version or a paused adapter."""
    kept_bytes: int = 0
    """The part of `unread_bytes` that was read, and stays only for a consumer group."""
    stored_bytes: int = 0
    """All that ended jobs hold, read or not."""
    backlog_bytes: int = 0
    publications: list[PublicationStatus] = []
    """The recent ones, newest first."""
    open_episodes: int = 0
    ended_episodes: int = 0
    """Those that their trainer has yet to receive."""
    episode_bytes: int = 0
    """What the open and the ended episodes hold."""
    episodes_wait: bool = False
    """Whether new episodes wait for room in the budget."""
    waiting_agents: int = 0
    """The agents that streams would start if the workers had room for them."""
    redis: RedisStatus = RedisStatus()

    @property
    def refusal(self) -> str | None:
        """In one line, why the newest base weights, or the newest of some adapter, are not served."""
        newest = {entry.adapter: entry for entry in reversed(self.publications)}
        refused = (entry for entry in newest.values() if entry.fate == "refused")
        return listing(map(_describe_refusal, refused), 3, "; ") or None

    @property
    def outdated(self) -> dict[str, str]:
        """What is wrong with each worker of an older release. The first two do not check whether they may join."""
        newest = max((worker.release for worker in self.workers), default=0)
        return {w.id: "runs an older release of rollq than others; stop it" for w in self.workers if w.release < newest}

    @property
    def obstacle(self) -> str | None:
        """In one line, why waiting jobs do not start, or None if nothing keeps them."""
        if self.paused:
            return f"the queue {self.queue!r} is paused; resume it to go on"
        if self.asleep:
            return "the fleet is asleep; wake it to go on"
        if not self.workers and "#" in self.queue:
            return "the pin has lost its workers, and waits for one that is starting"
        if not self.workers:
            return f"no live worker serves the queue {self.queue!r}; start one with `rollq worker`"
        groups = f"the consumer groups {listing(map(repr, self.groups), 3)}"
        holders = f" ({groups} hold results)" if self.groups else ""
        # A pinned client sees only the workers of its pin.
        workers = [worker for worker in self.workers if worker.pin == (self.queue.partition("#")[2] or None)]
        if not any(map(_takes_jobs, workers)):
            states = (f"{w.id} is {describe_state(w) if w in workers else 'pinned'}" for w in self.workers)
            return f"no worker is taking jobs: {listing(states, 3, '; ')}{holders}"
        if self.groups and min(self.kept_bytes, self.unread_bytes) > self.settings.result_budget:
            kept = f"results that stay only for {groups} ({self.kept_bytes:,} bytes)"
            return f"{kept} are over the budget; acknowledge them, or delete an idle group with Client.drop_group"
        causes = []
        if self.held_back and not self.running:
            causes.append(f"jobs wait for a paused adapter or for a version above {self.version}")
            causes += filter(None, [self.refusal])
        if self.unread_bytes > self.settings.result_budget:
            causes.append(
                f"unread results ({self.unread_bytes:,} bytes) are over the budget, so only jobs that a reader waits "
                f"for start; read, acknowledge or purge them{holders}"
            )
        return "; also, ".join(causes) or None

    @property
    def why_full(self) -> str | None:
        """In one line, why `submit` waits, or None if there is room."""
        if self.queued >= self.settings.max_queued:
            return "the backlog is at the queue's max_queued; wait, or raise it with configure"
        if self.backlog_bytes >= self.settings.backlog_budget and self.queued + self.running:
            backlog = f"unfinished jobs and their checkpoints ({self.backlog_bytes:,} bytes)"
            return f"{backlog} fill the queue's backlog_budget; wait, or raise it with configure"
        return None

    @property
    def why_no_episode(self) -> str | None:
        """In one line, why new episodes wait, or None if they do not."""
        if not self.episodes_wait:
            return None
        held = f"{self.open_episodes:,} open and {self.ended_episodes:,} ended ones hold {self.episode_bytes:,} bytes"
        is_lower = 0 < self.redis.maxmemory // 2 < self.settings.result_budget or self.redis.is_full
        limit = "Redis's maxmemory" if is_lower else "the result_budget"
        return f"new episodes wait for room, since {held} and will grow; raise {limit}, or see `rollq episodes`"


def name_version(version: int, adapter: str | None) -> str:
    return f"version {version}" + (f" of the adapter {adapter!r}" if adapter else "")


def _describe_refusal(entry: PublicationStatus) -> str:
    reasons = listing(dict.fromkeys(entry.reasons.values()), 2, "; ")
    return f"every worker refused {name_version(entry.version, entry.adapter)}: {reasons}"


def _takes_jobs(worker: WorkerStatus) -> bool:
    return worker.state in ("serving", "fetching") and (worker.hampered or not worker.detail)


def describe_state(worker: WorkerStatus) -> str:
    if worker.is_silent:
        return "silent, so frozen, killed or cut off from Redis"
    state = "in need of weights" if worker.state == "needs_weights" else worker.state
    return f"{state} ({worker.detail})" if worker.detail else state


class JobStatus(Struct, frozen=True, kw_only=True):
    """A job's hash. Times are Unix seconds on Redis's clock."""

    id: str
    state: str
    run: int = 1
    attempts: int = 0
    n: int = 1
    priority: int = 0
    tag: str | None = None
    adapter: str | None = None
    session: str | None = None
    settings: str = "{}"
    """The sampling settings, as JSON."""
    worker: str | None = None
    submitted_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    version: int | None = None
    """Once it has ended, the newest version of its tokens."""
    tokens: int = 0
    error_code: str | None = None
    error: str | None = None


class EpisodeStatus(Struct, frozen=True, kw_only=True):
    """An episode's hash, or a session's."""

    id: str
    state: str
    turns: int = 0
    tokens: int = 0
    reward: float | None = None
    error_code: str | None = None
    bytes: int = 0
    """What it holds of the budget, for as long as it `is_kept`."""
    is_kept: bool = False
    """Its trainer has yet to receive it."""
    idle_seconds: float | None = None
    """Since it was opened or last gained a turn. An earlier release has noted no such time."""
    pin: str = ""
