"""A durable rollout queue for reinforcement learning on language models."""

from rollq.bulk.run import run
from rollq.client import Client
from rollq.client.batch import Batch
from rollq.client.scoring import Score
from rollq.client.sync import SyncBatch, SyncClient
from rollq.convergence import Reached
from rollq.episodes.episode import Episode
from rollq.episodes.session import Session
from rollq.training.collate import Tensors, collate, logprob_gap
from rollq.training.episode_stream import EpisodeStream
from rollq.training.packing import pack
from rollq.training.stream import RolloutStream, SyncRolloutStream
from rollq.weights.models import make_probe
from rollq_schemas.control import Probe
from rollq_schemas.errors import (
    ControlError,
    ControlTimeout,
    CorruptRecord,
    InvalidJob,
    JobConflict,
    QueueFull,
    RedisUnavailable,
    RollqError,
    UnknownJob,
    WaitTimeout,
)
from rollq_schemas.jobs import ApiRequest, Job, Sampling, StructuredOutputs
from rollq_schemas.results import ApiResponse, Delta, Failure, Result, Rollout, Scores, Span
from rollq_schemas.status import JobStatus, QueueStatus, WorkerStatus

__all__ = [
    "ApiRequest",
    "ApiResponse",
    "Batch",
    "Client",
    "ControlError",
    "ControlTimeout",
    "CorruptRecord",
    "Delta",
    "Episode",
    "EpisodeStream",
    "Failure",
    "InvalidJob",
    "Job",
    "JobConflict",
    "JobStatus",
    "Probe",
    "QueueFull",
    "QueueStatus",
    "Reached",
    "RedisUnavailable",
    "Result",
    "Rollout",
    "RolloutStream",
    "RollqError",
    "Sampling",
    "Score",
    "Scores",
    "Session",
    "Span",
    "StructuredOutputs",
    "SyncBatch",
    "SyncClient",
    "SyncRolloutStream",
    "Tensors",
    "UnknownJob",
    "WaitTimeout",
    "WorkerStatus",
    "collate",
    "logprob_gap",
    "make_probe",
    "pack",
    "run",
]
