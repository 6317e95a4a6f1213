"""Scoring sampled tokens under another model: one job for each training row, which names the spans of its replies."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from msgspec.structs import replace

from rollq.client.client import Client
from rollq.client.controls import checked_name
from rollq.client.sync import SyncClient
from rollq.episodes.episode import Episode
from rollq.episodes.rows import Branch
from rollq.episodes.sequences import attempts_of
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Sampling, Scoring
from rollq_schemas.limits import MAX_TOP_LOGPROBS
from rollq_schemas.results import NO_TOKENS, Result, Rollout, Scores, Tokens
from rollq_schemas.runtime.tasks import off_loop

Group = TypeVar("Group", Result, list[Episode])

# Even in characters of four bytes, so much of a prefix leaves room in an id for the hash.
_PREFIX_CHARS = 48


class Score:
    """A model that scores a stream's rollouts, with the arguments of `Client.score`."""

    def __init__(
        self, client: Client | SyncClient, *, top_k: int | Literal["student"] = 0, adapter: str | None = None
    ) -> None:
        if not isinstance(client, Client | SyncClient):
            raise TypeError(f"scores come from the Client of the teacher's queue, not a {type(client).__name__}")
        is_number = isinstance(top_k, int | np.integer) and not isinstance(top_k, bool)
        if not (top_k == "student" or (is_number and 0 <= top_k <= MAX_TOP_LOGPROBS)):
            raise ValueError(f'top_k must be a number from 0 to {MAX_TOP_LOGPROBS:,}, or "student", not {top_k!r}')
        self.client = client._client if isinstance(client, SyncClient) else client
        self.top_k = top_k
        self.adapter = None if adapter is None else checked_name("adapter", adapter)


async def scores_of(score: Score, groups: Iterable[Any], timeout: float | None) -> list[Scores]:
    rows = [row for group in groups for row in _rows(group)]
    results = await score.client._run_or_cancel([_job(score, row) for row in rows if row.turns], timeout)
    scored = zip((row for row in rows if row.turns), results, strict=True)
    found = [replace(_scores(row, result), checksum=checksum(row.token_ids)) for row, result in scored]
    # A session without a turn is a sequence too, with no sampled token.
    empty, rest = _part(found[0], slice(0)) if found else Scores(NO_TOKENS.view(np.float32)), iter(found)
    return [next(rest) if row.turns else empty for row in rows]


async def score_jobs(score: Score, group: Group, prefix: str) -> list[Job]:
    """A job for each row. The same prefix, settings and tokens give the same ids, so they are safe to submit again."""
    jobs = [_job(score, row) for row in _rows(group)]
    return await off_loop(sum(np.asarray(job.prompt).nbytes for job in jobs), _with_fixed_ids, jobs, prefix)


def with_scores(group: Group, name: str, results: Sequence[Result]) -> Group:
    """The group with the results of its `score_jobs` on its rollouts. Raises `RollqError` unless all are done."""
    parts: list[tuple[str, Rollout]] = []
    for row, result in zip(_rows(group), results, strict=True):
        scores, start = _scores(row, result), 0
        for turn in row.turns:
            (rollout,) = turn.rollouts
            own = _part(scores, slice(start, start := start + rollout.token_count))
            parts.append((turn.id, replace(rollout, scores=rollout.scores | {name: own})))
    if isinstance(group, Result):
        return replace(group, rollouts=[rollout for _, rollout in parts])
    scored = dict(parts)
    for episode in group:
        # Its branches are made anew from its stored turns, here and after pickling.
        stored = episode._stored.items()
        episode._stored = {id: replace(turn, rollouts=[scored[id]]) if id in scored else turn for id, turn in stored}
        episode._branches = None
    return group


def _rows(group: object) -> list[Branch]:
    return [branch for branches, _ in attempts_of(group) for branch in branches]


def _job(score: Score, row: Branch) -> Job:
    last = row.turns[-1]
    if unheld := next((turn for turn in row.turns if turn.other_media), None):
        raise RollqError(f"job {unheld.id!r} cannot be scored: its result lacks the {unheld.other_media[0]} it read")
    spans = [(len(turn.prompt_ids), len(turn.prompt_ids) + turn.rollouts[0].token_count) for turn in row.turns]
    scoring = Scoring(spans=spans, tokenizer=last.tokenizer)
    if score.top_k == "student":
        ids = _students_ids(row)
        scoring = replace(scoring, top_k=ids.shape[1], top_ids=ids.astype("<i4").tobytes())
    else:
        scoring = replace(scoring, top_k=int(score.top_k))
    return Job(
        prompt=row.token_ids[: spans[-1][1]],
        scoring=scoring,
        # The queue and the workers reserve room by this.
        sampling=Sampling(max_tokens=1),
        adapter=score.adapter,
        experts=False,
        images=last.images or None,
        mm_processor_kwargs=last.mm_processor_kwargs or None,
    )


def _with_fixed_ids(jobs: list[Job], prefix: str) -> list[Job]:
    contents = (f"{prefix} {index} {encode_job(replace(job, id='score')).digest}" for index, job in enumerate(jobs))
    names = (hashlib.sha256(content.encode()).hexdigest()[:32] for content in contents)
    return [replace(job, id=f"{prefix[:_PREFIX_CHARS]}:score:{name}") for job, name in zip(jobs, names, strict=True)]


def _students_ids(row: Branch) -> Tokens:
    parts = []
    for turn in row.turns:
        if (top := turn.rollouts[0].top_logprobs) is None:
            raise RollqError(f'job {turn.id!r} has no top ids for top_k="student"; sample with Sampling(logprobs=k)')
        # An agent may have asked for more of them than the trainer did.
        parts.append(top.token_ids[:, : (turn.sampling and turn.sampling.logprobs) or None])
    k = min(part.shape[1] for part in parts)
    return np.concatenate([part[:, :k] for part in parts])


def _scores(row: Branch, result: Result) -> Scores:
    if result.status != "done":
        cause = f" ({result.error.code}: {result.error.message})" if result.error else ""
        raise RollqError(f"the scoring of job {row.turns[-1].id!r} ended {result.status}{cause}")
    (rollout,) = result.rollouts
    if (top := rollout.top_logprobs) is None:
        return Scores(rollout.logprobs)
    return Scores(rollout.logprobs, top.token_ids if len(top.token_ids) else _students_ids(row), top.logprobs)


def _part(scores: Scores, tokens: slice) -> Scores:
    if scores.top_ids is None or scores.top_logprobs is None:
        return Scores(scores.logprobs[tokens])
    return Scores(scores.logprobs[tokens], scores.top_ids[tokens], scores.top_logprobs[tokens])
