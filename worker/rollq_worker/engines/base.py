"""The contract of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rollq_schemas.control import Publication, WakeTag
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import ApiRequest, Job, Sampling
from rollq_schemas.results import Logprobs, Rollout, Tokens


class Rejected(RollqError):
    """The job cannot succeed on this model, so it fails without another try."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class RejectedHere(Rejected):
    """The job cannot succeed on this worker. It fails only if another worker, where there is one, agrees."""


class EngineDead(RollqError):
    """The engine will never answer again."""


class Refused(RollqError):
    """Weights or a sleep were declined, and the engine is as it was."""


class HalfLoaded(RollqError):
    """Loading weights failed after it had begun to change them."""


class Routing(NamedTuple):
    layers: int
    top_k: int
    experts: int
    moe_layers: list[int]


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    model: str
    slots: int
    vocab_size: int
    context: int
    logprobs_mode: str
    full_precision: bool
    routing: Routing | None
    no_experts: str | None
    """Why `routing` is None."""
    quantised: bool = False
    sampling_masks: bool = False
    generates: bool = True
    """False for a model that only embeds, scores or transcribes."""
    fingerprint: str | None = None
    model_names: list[str] = field(default_factory=list)
    parallel: dict[str, int] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    """The engine's own settings that decide what a rollout holds, by their flags."""


class Request(NamedTuple):
    """One sample, or the rest of one."""

    prompt: Tokens
    earlier: Tokens
    """Output tokens from before a crash or a handover."""
    sampling: Sampling
    max_tokens: int
    """Counts `earlier` too, as `min_tokens` does."""
    seed: int | None
    text: bool
    experts_start: int | None
    """The first position whose experts are wanted, or None for none."""
    priority: int
    cache_salt: str
    adapter: str | None
    """An adapter's weights id."""
    media: Any = None
    trace: Mapping[Any, str] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    affinity: str | None = None
    """Shared by requests that begin alike, and so should meet the same prefix cache."""


class Rendered(NamedTuple):
    tokens: Tokens
    media: Any = None
    """What the engine needs beside the tokens of a prompt with images."""


class Generation(Protocol):
    """A request in the engine. Its tokens and logprobs leave out `earlier`; its text does not."""

    def count(self) -> int:
        """Tokens so far."""

    def peek(self, start: int) -> Rollout:
        """The tokens from `start`, without experts or text, and never the one that ended the sample."""

    async def outcome(self) -> Rollout:
        """All of it, once it has ended or been aborted."""


class Exchange(Protocol):
    """The worker's side of one API request while the engine answers it."""

    job: Job
    request: ApiRequest
    cache_salt: str
    adapter: tuple[str, str] | None
    """Its name and its weights id."""
    wants_experts: bool

    def respond(self, status: int, content_type: str) -> None: ...

    def write(self, data: bytes) -> None: ...

    def record(self, prompt: Tokens, generation: Generation) -> None:
        """A sample that is to be kept as a rollout has entered the engine."""

    def note_progress(self) -> None:
        """For work that is no rollout, so that the engine is not taken for stalled."""


class Engine(Protocol):
    """Any method may raise `EngineDead`."""

    info: EngineInfo

    def failure(self) -> str | None:
        """Why the engine is known to be dead. A stalled one says None."""

    def kv_usage(self) -> float | None: ...

    async def render(self, job: Job) -> Rendered:
        """For a prompt of text or chat messages."""

    async def serve(self, exchange: Exchange) -> None:
        """Answer an API request. Cancelling this aborts it."""

    async def decline(self, job: Job) -> None:
        """The job will never enter the engine, so free what its `kv_transfer_params` hold elsewhere."""

    async def start(self, request: Request) -> Generation: ...

    async def abort(self, generations: Sequence[Generation]) -> None: ...

    async def freeze(self, *, clear_cache: bool) -> None:
        """Stop at a token. When this returns, every `count` is final until `thaw`."""

    async def thaw(self) -> None: ...

    async def score(self, tokens: Tokens) -> Logprobs:
        """The unprocessed logprob of each token after the first, ahead of all other work."""

    def check_weights(self, folder: Path) -> None:
        """Raise `Refused` unless the checkpoint fits. Blocks, and leaves the engine alone."""

    async def load_weights(self, folder: Path, publication: Publication) -> None:
        """While frozen or asleep. Any error but `Refused` may leave the weights half loaded."""

    async def receive_weights(self, publication: Publication, worker: str) -> None:
        """As `load_weights`, from the trainer's memory."""

    def check_adapter(self, folder: Path) -> None:
        """As `check_weights`."""

    async def add_adapter(self, folder: Path, publication: Publication) -> None:
        """The folder must stay as it is until `remove_adapter`."""

    async def remove_adapter(self, weights_id: str) -> None: ...

    async def sleep(self, level: int) -> None:
        """While empty. Level 2 discards the weights."""

    async def wake(self, tag: WakeTag) -> None:
        """The engine runs again once every tag is awake."""

    async def reset_prefix_cache(self) -> None: ...

    async def profile(self, *, running: bool) -> None: ...

    async def ping(self) -> None:
        """A round trip to every process of the engine."""

    async def rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]: ...

    async def close(self) -> None: ...
