"""The contract of an engine. An engine raises `Refused` for a step that it cannot take."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec.structs import replace

from rollq_schemas.control import CallName, WakeTag, WeightVersion
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import ApiRequest, Job, Sampling, Scoring, new_id
from rollq_schemas.limits import MAX_INT32
from rollq_schemas.results import Logprobs, Rollout, Tokens


class Rejected(RollqError):
    """The job cannot succeed on this model, so it fails without another try."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class RejectedHere(Rejected):
    """The job cannot succeed on this worker. It fails only if another worker, where there is one, agrees."""


class ContextOverflow(Rejected, ValueError):
    """It is a ValueError because vLLM's serving code answers those with the status 400."""


class EngineDead(RollqError):
    """The engine will never answer again."""


class Refused(RollqError):
    """Weights or a sleep were declined, and the engine is as it was."""

    code: str | None = None
    """What a trainer's code may act on. It reaches the trainer as `ControlError.code`."""


class HalfLoaded(RollqError):
    """Loading weights failed after it had begun to change them."""


class Routing(NamedTuple):
    layers: int
    top_k: int
    experts: int
    moe_layers: list[int]


class Placeholders(NamedTuple):
    """The tokens that stand for images and other media. They are never sampled."""

    tokens: tuple[int, ...] = ()
    are_hidden_from_draws: bool = False
    """The engine passes over them as it draws a token, which leaves the logprobs those of a plain forward pass."""

    def blocked_under(self, settings: Any) -> tuple[int, ...]:
        """Those that a `Sampling`, or vLLM's like of it, must block. Narrowing could leave nothing else to draw."""
        is_truncated = settings.temperature > 0 and (settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0)
        is_narrowed = is_truncated or settings.allowed_token_ids or settings.structured_outputs is not None
        return () if self.are_hidden_from_draws and not is_narrowed else self.tokens


def with_blocked(sampling: Sampling, tokens: Sequence[int]) -> Sampling:
    if not tokens:
        return sampling
    return replace(sampling, blocked_token_ids=sorted({*tokens, *(sampling.blocked_token_ids or ())}))


class CacheSize(NamedTuple):
    tokens: int
    block: int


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
    cache: CacheSize | None = None
    """The prefix cache. This is None if there is none, or if what it evicts lives on elsewhere."""
    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    unrounded: frozenset[str] | None = None
    """The kinds of tensor that a trainer must not round, if the engine knows them."""
    sampling_masks: bool = False
    placeholders: Placeholders = field(default_factory=Placeholders)
    can_sleep: bool = True
    has_lora: bool = True
    generates: bool = True
    """This is False for a model that only embeds, scores or transcribes."""
    fingerprint: str | None = None
    model_type: str | None = None
    tokenizer: str | None = None
    """A hash of its vocabulary, if it has one."""
    model_names: list[str] = field(default_factory=list)
    parallel: dict[str, int] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    """The engine's further settings that all workers of a queue must share, by their labels."""


class Request(NamedTuple):
    """One sample, or the rest of one."""

    prompt: Tokens
    earlier: Tokens
    """Output tokens from before a crash or a requeue."""
    sampling: Sampling
    max_tokens: int
    """This counts `earlier` too, as `min_tokens` does."""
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
    """Requests that begin alike share this, so that they meet the same prefix cache."""
    scoring: Scoring | None = None
    """With this, nothing is sampled. The outcome holds those tokens of the prompt, with their unprocessed logprobs."""


def urgent_request(prompt: Tokens, sampling: Sampling, max_tokens: int, experts_start: int | None = None) -> Request:
    """A request of the worker's own. It goes ahead of all jobs, and shares no prefix cache with them."""
    return Request(prompt, prompt[:0], sampling, max_tokens, None, False, experts_start, -MAX_INT32 - 1, new_id(), None)


def derive_seed(seed: int, step: int, purpose: str) -> int:
    """Step 0 keeps the seed. Others are hashed, since with `seed + step` neighbouring seeds would overlap."""
    if step == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{purpose} {seed} {step}".encode()).digest()[:8]) >> 1


class Tokenizer(NamedTuple):
    """Special tokens count as text both ways, and none is added."""

    decode: Callable[[list[int]], str]
    encode: Callable[[str], list[int]]
    is_special: Callable[[int], bool] = lambda token: False


class Shown(NamedTuple):
    """What the model reads beside a prompt's tokens. These are fields of `Result`."""

    images: list[bytes]
    mm_processor_kwargs: dict[str, Any]
    other_media: list[str]


NOTHING_SHOWN = Shown([], {}, [])


class Rendered(NamedTuple):
    tokens: Tokens
    media: Any = None
    """What the engine needs beside the tokens of a prompt with images."""
    shown: Shown = NOTHING_SHOWN


class Generation(Protocol):
    """A request in the engine. Its tokens and logprobs leave out `earlier`; its text and its flags do not."""

    def count(self) -> int:
        """Tokens so far."""

    def peek(self, start: int) -> Rollout:
        """The tokens from `start`, without experts or text, and never the one that ended the sample."""

    async def outcome(self) -> Rollout:
        """The whole output, once the request has ended or been aborted."""


class Stored(NamedTuple):
    """What a sample of an API request had made on another engine. It may be nothing, or all of it."""

    rollout: Rollout
    steps: list[int]
    """The counts of tokens at which a stream passed its output on."""


class Exchange(Protocol):
    """The worker's side of one API request while the engine answers it."""

    request: ApiRequest
    sampling: Sampling | None
    """The trainer's settings, which hold whatever the request or the checkpoint says."""
    has_stored_samples: bool

    @property
    def job(self) -> Job: ...

    @property
    def is_aborted(self) -> bool:
        """A sample that is opened now ends at once, with its stored tokens. `Engine.abort` ends the earlier ones."""

    @property
    def cache_salt(self) -> str: ...

    @property
    def adapter(self) -> tuple[str, str] | None:
        """Its name and its weights id. An aborted request may lack the id."""

    @property
    def experts_start(self) -> int | None:
        """The first position whose experts are wanted, or None for none. `prompt_for` may change it."""

    def note_shown(self, shown: Shown) -> None:
        """This comes first for each of the request's prompts."""

    async def prompt_for(self, rendered: Tokens, tokenizer: Tokenizer | None) -> Tokens:
        """A turn's prompt, which keeps the earlier turn's own tokens where it can. May raise `ContextOverflow`."""

    def respond(self, status: int, content_type: str) -> None: ...

    def write(self, data: bytes) -> None: ...

    def open_sample(
        self, index: int, prompt: Tokens, sampling: Sampling, *, constrained: bool, has_extras: bool
    ) -> Stored:
        """A sample is to be kept as a rollout. The engine goes on from what this returns.

        It `has_extras` if it needs or gives something that `sampling` does not show and a checkpoint does not hold.
        """

    def record(self, index: int, generation: Generation) -> None:
        """That sample has entered the engine. One that was stored whole does not."""

    def note_step(self, index: int, count: int) -> None:
        """The stream is about to pass on that sample's first `count` tokens."""

    def note_progress(self) -> None:
        """Count work that is no rollout, so that the engine is not taken for stalled."""


class Engine(Protocol):
    """What every engine does. The protocols below it are optional. Any method may raise `EngineDead`."""

    info: EngineInfo

    def failure(self) -> str | None:
        """Why the engine is known to be dead. A stalled one says None."""

    def kv_usage(self) -> float | None: ...

    def preempted_tokens(self) -> int:
        """How many tokens it has computed again for requests that it had to put aside."""

    async def render(self, job: Job) -> Rendered:
        """Tokenise a prompt, unless it is token ids, and process its images."""

    async def text_of(self, tokens: Tokens) -> str:
        """Special tokens are spelled out."""

    async def start(self, request: Request) -> Generation: ...

    async def abort(self, generations: Sequence[Generation]) -> None: ...

    async def serve(self, exchange: Exchange) -> None:
        """Answer an API request. Cancelling this aborts it."""

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        """The status and the JSON for a route that needs no weights. Without a body it is a GET."""

    async def freeze(self, *, clear_cache: bool) -> None:
        """Stop at a token. When this returns, every `count` is final until `thaw`."""

    async def thaw(self) -> None: ...

    async def score(self, tokens: Tokens) -> Logprobs:
        """The unprocessed logprob of each token after the first. This goes ahead of all other work."""

    def check_weights(self, folder: Path) -> None:
        """Raise `Refused` unless the checkpoint fits. It blocks, and leaves the engine alone."""

    async def load_weights(self, folder: Path, weights: WeightVersion) -> None:
        """The engine is frozen or asleep. Any error but `Refused` may leave the weights half loaded."""

    async def follow_trainer(self, name: CallName, info: Any, *, is_native: bool) -> object:
        """Take one call of a direct transfer, and answer it. It may be cancelled, whatever the trainer does."""

    async def end_update(self, weights: WeightVersion, failure: str | None) -> int:
        """End a direct transfer as `load_weights` ends, or with that failure. Returns the bytes that came."""

    def check_adapter(self, folder: Path) -> None: ...

    async def add_adapter(self, folder: Path, weights: WeightVersion) -> None:
        """The engine keeps a copy of its own, so the folder may go once this returns."""

    async def remove_adapter(self, weights_id: str) -> None: ...

    async def sleep(self, level: int) -> None:
        """The engine is empty. Level 2 discards the weights."""

    async def wake(self, tag: WakeTag) -> None:
        """The engine runs again once every tag is awake."""

    async def close(self) -> None: ...


@runtime_checkable
class InPlace(Protocol):
    """Deltas that follow the weights of the last `load_weights` or `apply_deltas`, written into the running model."""

    async def prepare_deltas(self, files: list[Path]) -> str | None:
        """The engine goes on serving. Returns why it needs a whole checkpoint instead, if it does."""

    async def apply_deltas(self, weights: WeightVersion) -> None:
        """Do as `load_weights` does, with the deltas that were prepared last."""


@runtime_checkable
class Maintenance(Protocol):
    async def reset_prefix_cache(self) -> None: ...

    async def profile(self, *, running: bool) -> None: ...

    async def ping(self) -> None:
        """Make a round trip to every process of the engine."""

    async def rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]: ...
