"""Which waiting jobs a worker claims. A new scheduling rule goes here.

A claim has three steps. survey.lua shows the most urgent lanes, `route` picks jobs from them, and claim.lua pops and
leases the picks. `route` is a pure function, and takes one job after another by these rules:

- `_Router._may_open` and `_Router._has_next`: which lanes and jobs are left to other workers.
- `_Router._may_take`: how many jobs the worker's KV cache and its share of the fleet's work allow.
- `_Router._order`: which lane's first job goes next. A lane itself is in the order of priority and then of arrival.
- `_Router._holder_of`: which jobs are forwarded to a worker that has their prefix cached.

A slow worker takes nothing while a sound one has room. A conversation would fall behind there, so it also leaves a new
one alone until that has waited for as long as its turn would take.

Other workers claim between the steps. So a pick names a lane and bounds, and the script takes whichever jobs are first
in that lane by then. Workers that claim at the same moment then all get jobs.
"""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

from rollq_schemas.codec.prompts import PREFIX_IMBALANCE
from rollq_schemas.queue.scripts import BATCH_JOBS

# A worker with a full cache holds back one job for each of this many tags at most. Any more would only leave the queue.
_MOST_BLOCKED_TAGS = 8
# This stands in for a turn's length until jobs have ended.
_LEAST_TURN_TOKENS = 16
_MY_SESSIONS, _MY_PREFIXES, _OTHERS = range(3)


class ClaimFilter(Struct, frozen=True):
    """What a worker has reached, which decides the jobs that it may claim."""

    epoch: int
    version: int
    without: list[str]
    """The adapters that it lacks."""
    last_job: int | None = None
    """While it fetches new weights, it may take only jobs with a sequence number up to this one."""
    pin: str = ""


class CacheRoom(Struct, frozen=True):
    """What a worker's KV cache allows."""

    new_jobs: int
    """How many jobs it has room for, beside the turns of its own sessions."""
    affinity_timeout: float
    """The seconds for which it leaves a job to the worker that has the job's prompt cached."""
    blocked: dict[str, int] | None = None
    """By tag, the most urgent priority among the jobs that it holds back. None while that is not known yet."""


class Claimant(NamedTuple):
    """The worker that asks for jobs."""

    worker: str
    allowed: ClaimFilter
    free: int
    """Its empty slots."""
    spare: int
    """The samples that it may prefetch."""
    load: int
    """The jobs that it holds."""
    cache: CacheRoom | None = None
    slow_step: float | None = None
    """The seconds that it takes for a token, if it is slow."""


class QueuedJob(Struct, array_like=True, gc=False):
    priority: float
    sequence: int
    samples: int = 1
    waited_ms: int = 0
    prefixes: str = ""
    """The keys of its prompt's beginnings, longest first, with spaces between them."""
    has_session: bool = False


class Lane(Struct):
    name: str
    size: int
    jobs: list[QueuedJob]
    """Its first jobs. Those behind them are taken to be like the last of these."""
    running: int = 0
    """The samples of its tag that run in the whole fleet."""
    owner: Literal["idle", "busy"] | None = None
    """The state of the worker that its jobs prefer, if that is another one and is serving."""
    avoids_me: bool = False
    """Its jobs have failed on this worker, and another one can try them."""
    awaited: str | None = None
    """Over the result budget, each job that a reader waits for is shown as a lane. This is its id."""
    is_blocked: bool = False
    """The awaited job waits for a retry, a version or its adapter."""


class Survey(Struct):
    lanes: list[Lane] = []
    horizon: float | None = None
    """The priority of the most urgent lane that is not shown."""
    is_partial: bool = False
    """Another survey would show further lanes, even if nothing is claimed."""
    is_over_budget: bool = False
    idle_loads: list[int] = []
    """The loads of the other workers that have empty slots. A slow worker is never among them."""
    tokens_per_job: float = 0
    """The mean so far, which only a slow worker is shown."""
    by_prefix: bool = False
    holders: dict[str, str] = {}
    """By prefix, workers that have it cached, with tabs between them."""
    loads: dict[str, int] = {}
    """The jobs that each serving holder has or was forwarded."""
    is_listed: bool = False
    """Redis will wake the worker when there is new work."""


class Pick(Struct, omit_defaults=True):
    lane: str
    jobs: int
    max_priority: float | None = None
    max_sequence: int | None = None
    forward_to: str | None = None
    awaited: str | None = None


class Plan(Struct):
    picks: list[Pick]
    room: int
    """The claim stops at this many samples."""
    may_idle: bool
    """If slots stay empty, Redis may list the worker as idle."""
    leaves_work: bool
    """Redis should wake another worker."""
    has_more: bool
    """A further claim may find more for this worker."""
    retry_in: float
    """The seconds until a job that is left to another worker may be taken."""


def route(survey: Survey, claimant: Claimant) -> Plan:
    if survey.is_over_budget:
        # Awaited jobs are few and hold up their readers, so any worker takes them, but only for its empty slots.
        return _Router(survey, claimant._replace(spare=0, cache=None)).plan()
    return _Router(survey, claimant).plan()


def hidden_owners(cache: CacheRoom | None) -> list[str]:
    """The lanes of other workers in these states are left to them, so a survey need not show those lanes.

    An idle worker has been woken for its own jobs. A full cache has no room for those of a busy one.
    """
    return ["idle"] if cache is None or cache.new_jobs else ["idle", "busy"]


def fair_share(load: int, idle_loads: list[int], waiting: int) -> int:
    """How many of the waiting jobs bring a worker level with the idle ones. It is at least one."""
    total, workers = waiting + load, 1
    for other in sorted(idle_loads):
        if other < total / workers:
            total, workers = total + other, workers + 1
    return max(1, math.ceil(total / workers) - load)


class _Cursor:
    """A lane, and how far the plan has come in it."""

    def __init__(self, lane: Lane, worker: str) -> None:
        self.lane, self.taken, self.job = lane, 0, lane.jobs[0]
        _, self.adapter, tag, affinity = lane.name.split("\t")
        # Jobs without a tag count under their adapter's name, so that trainers of adapters share a fleet fairly.
        self.tag = tag or self.adapter
        self.nearness = {worker: _MY_SESSIONS, f"~{worker}": _MY_PREFIXES}.get(affinity, _OTHERS)

    def advance(self, jobs: int) -> None:
        self.taken += jobs
        self.job = self.lane.jobs[min(self.taken, len(self.lane.jobs) - 1)]


class _Router:
    def __init__(self, survey: Survey, claimant: Claimant) -> None:
        self._survey, self._me, self._cache = survey, claimant, claimant.cache
        self._new_jobs = self._cache.new_jobs if self._cache else math.inf
        self._holders, self._loads, self._load = dict(survey.holders), dict(survey.loads), claimant.load
        self._passed_over, self._retry_in = False, math.inf
        cursors = (_Cursor(lane, claimant.worker) for lane in survey.lanes)
        self._open = [cursor for cursor in cursors if self._may_open(cursor) and self._has_next(cursor)]
        self._running = {cursor.tag: cursor.lane.running for cursor in self._open}
        self._room, self._share = claimant.free + claimant.spare, math.inf
        self._blocked = self._cache.blocked if self._cache and not self._new_jobs else None
        if survey.idle_loads:
            # While other workers are idle, this one prefetches nothing and holds nothing back.
            waiting = sum(cursor.lane.size for cursor in self._open if cursor.nearness == _OTHERS)
            self._room, self._blocked = claimant.free, None
            self._share = fair_share(claimant.load, survey.idle_loads, waiting)

    def plan(self) -> Plan:
        picks: list[Pick] = []
        jobs = samples = 0
        while (takeable := [*filter(self._may_take, self._open)]) and jobs < BATCH_JOBS and samples < self._room:
            cursor = min(takeable, key=self._order)
            if self._must_look_again(cursor):
                break
            takeable.remove(cursor)
            job, most = cursor.job, min(BATCH_JOBS - jobs, math.ceil((self._room - samples) / cursor.job.samples))
            picks.append(pick := self._pick(cursor, takeable, most))
            jobs, samples = jobs + pick.jobs, samples + (0 if pick.forward_to else pick.jobs * job.samples)
            self._count(cursor, pick)
        hidden = self._survey.is_partial or bool(picks and self._survey.horizon is not None)
        has_room = self._new_jobs > 0
        has_more = bool(picks and takeable) or (hidden and has_room and self._share > 0)
        # A worker that cannot take some of the waiting jobs must not absorb the wake-ups for them.
        may_idle = has_room and not (self._passed_over or has_more or self._me.slow_step)
        leaves_work = bool(self._open) or hidden or self._passed_over
        return Plan(picks, self._room, may_idle, leaves_work, has_more, self._retry_in)

    def _may_open(self, cursor: _Cursor) -> bool:
        lane = cursor.lane
        gives_way = self._me.slow_step and self._survey.idle_loads
        if gives_way or lane.avoids_me or lane.is_blocked or cursor.adapter in self._me.allowed.without:
            self._passed_over = True
            return False
        return lane.awaited is not None or lane.owner not in hidden_owners(self._cache)

    def _has_next(self, cursor: _Cursor) -> bool:
        job, last_job = cursor.job, self._me.allowed.last_job
        if cursor.taken == cursor.lane.size:
            return False
        if last_job is not None and job.sequence > last_job:
            self._passed_over = True
            return False
        patience = self._cache.affinity_timeout if cursor.lane.owner and self._cache else 0
        if self._me.slow_step and job.has_session and cursor.nearness != _MY_SESSIONS:
            patience = max(patience, self._me.slow_step * max(self._survey.tokens_per_job, _LEAST_TURN_TOKENS))
        if patience and (wait := patience - job.waited_ms / 1000) > 0:
            self._retry_in = min(self._retry_in, wait)
            return False
        return True

    def _may_take(self, cursor: _Cursor) -> bool:
        if cursor.nearness == _MY_SESSIONS:
            return True
        if self._new_jobs > 0:
            return self._share > 0 or cursor.nearness == _MY_PREFIXES
        if self._blocked is None:
            return False
        # A worker with a full cache still takes the first job of each tag. It then has one at hand when room comes
        # free, and can let an urgent job, or a tag that is short of its share, displace others.
        for_a_new_tag = math.inf if len(self._blocked) < _MOST_BLOCKED_TAGS else min(self._blocked.values())
        return cursor.job.priority < self._blocked.get(cursor.tag, for_a_new_tag)

    def _order(self, cursor: _Cursor) -> tuple[float, int, int, int]:
        """Priority first, then the tag with the fewest running samples, then what is cached here, then arrival."""
        return cursor.job.priority, self._running[cursor.tag], cursor.nearness, cursor.job.sequence

    def _holder_of(self, job: QueuedJob) -> str | None:
        """Another worker that has the job's longest known prefix, unless it has far more to do than this one."""
        for prefix in job.prefixes.split():
            for worker in self._holders.get(prefix, "").split("\t"):
                if worker == self._me.worker:
                    return None
                if self._loads.get(worker, math.inf) < self._load + PREFIX_IMBALANCE:
                    return worker
        return None

    def _is_judged_singly(self, cursor: _Cursor) -> bool:
        """Whether the choice holds for this job alone, because it rests on the job's prompt or age."""
        return bool(cursor.job.prefixes or (cursor.lane.owner and self._cache))

    def _must_look_again(self, cursor: _Cursor) -> bool:
        if cursor.taken >= len(cursor.lane.jobs) and self._is_judged_singly(cursor):
            return True
        # More urgent jobs lie past the horizon. They are no reason to stop if this worker may be unable to take them.
        horizon, could_take_any = self._survey.horizon, self._new_jobs > 0 and self._retry_in == math.inf
        return horizon is not None and cursor.job.priority > horizon and could_take_any

    def _pick(self, cursor: _Cursor, rivals: list[_Cursor], most: int) -> Pick:
        """The lane's next job, or as many as `most` of them if no other lane competes."""
        lane, job, last_job = cursor.lane, cursor.job, self._me.allowed.last_job
        if self._is_judged_singly(cursor):
            return Pick(lane.name, 1, job.priority, job.sequence, self._holder_of(job))
        if rivals:
            return Pick(lane.name, 1, min(one.job.priority for one in rivals), last_job, awaited=lane.awaited)
        if cursor.nearness != _MY_SESSIONS:
            most = int(min(most, max(1, self._new_jobs), self._share if cursor.nearness == _OTHERS else most))
        # A later job with a prefix has to be judged by itself.
        plain = next((at for at, one in enumerate(lane.jobs) if at > cursor.taken and one.prefixes), lane.size)
        bound = None if self._survey.horizon is None else max(job.priority, self._survey.horizon)
        return Pick(lane.name, min(most, plain - cursor.taken), bound, last_job, awaited=lane.awaited)

    def _count(self, cursor: _Cursor, pick: Pick) -> None:
        if pick.forward_to:
            self._loads[pick.forward_to] += 1
        else:
            self._load += pick.jobs
            self._running[cursor.tag] += pick.jobs * cursor.job.samples
            self._holders |= dict.fromkeys(cursor.job.prefixes.split(), self._me.worker)
            if cursor.nearness == _OTHERS:
                self._share -= pick.jobs
            if cursor.nearness != _MY_SESSIONS:
                self._new_jobs, self._blocked = self._new_jobs - pick.jobs, None
        cursor.advance(pick.jobs)
        if not self._has_next(cursor):
            self._open.remove(cursor)
