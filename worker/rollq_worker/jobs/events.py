"""What can happen to a job on a worker. The loop in `runner` takes these in order."""

from collections.abc import Sequence

from msgspec import Struct

from rollq_schemas.codec.results import PackedResult
from rollq_schemas.queue.leases import Claim, ClaimFilter
from rollq_schemas.results import Result
from rollq_worker.jobs.held_job import HeldJob


class Claimed(Struct):
    claims: Sequence[Claim]
    under: ClaimFilter


class Prepared(Struct):
    held: HeldJob


class Started(Struct):
    held: HeldJob


class SampleEnded(Struct):
    held: HeldJob


class Finished(Struct):
    held: HeldJob
    result: Result
    packed: PackedResult


class Failed(Struct):
    held: HeldJob
    error: Exception


class Lost(Struct):
    """These jobs were cancelled, or have gone to another worker."""

    ids: Sequence[str]


class Aborted(Struct):
    """These jobs are to end with the tokens that they have."""

    ids: Sequence[str]


class Stop(Struct):
    """These running jobs are to be cut at a token, and requeued with all that they have."""

    jobs: list[HeldJob]


class Requeue(Struct):
    """These jobs go back to the queue, at no cost of an attempt."""

    jobs: list[HeldJob]
    keep_tokens: bool = True
    delay_ms: int = 0


class RequeuePrefetch(Struct):
    """The jobs that wait for a slot go back to the queue. With `closing`, so do all others that have not started."""

    closing: bool


class Abandon(Struct):
    """The engine is of no more use. Given the reason for its `death`, its running jobs are suspects."""

    death: str | None


class Tick(Struct):
    """Time has passed, or the worker has opened."""


JobEvent = Prepared | Started | SampleEnded | Finished | Failed
Event = JobEvent | Claimed | Lost | Aborted | Stop | Requeue | RequeuePrefetch | Abandon | Tick
