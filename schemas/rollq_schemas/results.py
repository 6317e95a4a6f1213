"""What a trainer gets back. Arrays are read-only."""

from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from rollq_schemas.jobs import After, Sampling

TerminalState = Literal["done", "failed", "cancelled", "expired"]
TERMINAL_STATES: tuple[TerminalState, ...] = ("done", "failed", "cancelled", "expired")

Tokens = NDArray[np.int32]
Logprobs = NDArray[np.float32]
Flags = NDArray[np.bool_]
Experts = NDArray[np.unsignedinteger[Any]]
NO_TOKENS: Tokens = np.frombuffer(b"", np.int32)


class _WithArrays(Struct, frozen=True, eq=False):
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return all(
            np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else a == b
            for a, b in zip(astuple(self), astuple(other), strict=True)
        )


class Span(Struct, frozen=True, omit_defaults=True, gc=False):
    """Output tokens `start` to `end` (half-open) were sampled from these weights."""

    version: int
    weights_id: str
    start: int
    end: int
    stale_cache: bool = False
    """They went on over a KV cache that older weights had built, so no plain forward pass gives their logprobs."""


class Timing(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Seconds, for the rollout's last stay in an engine. None where the engine does not say."""

    redis_queue: float | None = None
    engine_queue: float | None = None
    first_token: float | None = None
    between_tokens: float | None = None
    total: float | None = None
    tokens_per_second: float | None = None


class Speculation(Struct, frozen=True):
    """Draft tokens of speculative decoding."""

    drafted: int
    accepted: int


class TopLogprobs(_WithArrays, frozen=True):
    """The k likeliest tokens at each position, likeliest first. Both arrays are `[positions, k]`."""

    token_ids: Tokens
    logprobs: Logprobs


class SamplingMask(_WithArrays, frozen=True):
    """The tokens that output position i could sample: `token_ids[offsets[i]:offsets[i + 1]]`."""

    token_ids: Tokens
    offsets: Tokens


class Scores(_WithArrays, frozen=True):
    """What another model makes of n sampled tokens, from its unprocessed distribution."""

    logprobs: Logprobs
    """`[n]`: of the sampled tokens themselves."""
    top_ids: Tokens | None = None
    top_logprobs: Logprobs | None = None
    """`[n, k]`: of `top_ids`."""
    checksum: str = ""
    """`client.score` gives that of the sequence's tokens, so that no other sequence can get these scores."""


class Rollout(_WithArrays, frozen=True, kw_only=True):
    """One sample."""

    token_ids: Tokens
    """As they were sampled, with the end token or the one that completed a stop string."""
    logprobs: Logprobs
    """There is one logprob per token."""
    experts: Experts | None = None
    """`[prompt + output - 1 - experts_start, layers, top_k]`: the last token has no row."""
    text: str | None = None
    finish_reason: str = "abort"
    """`stop`, `length`, or `abort` for a sample that was cut short."""
    stop_reason: int | str | None = None
    versions: list[Span] = []
    timing: Timing = Timing()
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    continued: int = 0
    """How often the sample went on from stored tokens, after a crash or a requeue."""
    restarted: int = 0
    """How often stored tokens could not be continued exactly and the sample began again."""
    top_logprobs: TopLogprobs | None = None
    sampling_mask: SamplingMask | None = None
    """What top-k and top-p left at each position. It needs vLLM's `--return-sampling-mask` and its V2 runner."""
    prompt_logprobs: Logprobs | None = None
    """One per prompt token after the first, from the unprocessed distribution."""
    prompt_top_logprobs: TopLogprobs | None = None
    speculation: Speculation | None = None
    kv_transfer_params: dict[str, Any] | None = None
    prompt_ids: Tokens | None = None
    """This is set only where an API request had several prompts, and this one is not the result's."""
    constrained: Flags | None = None
    """For each token, whether a grammar or a thinking budget narrowed the choice. None if that holds for none."""
    forced: Flags | None = None
    """For each token, whether they left no alternative to it. None if that holds for none."""
    scores: dict[str, Scores] = {}
    """By the names in a stream's `score=`."""
    reward: float | None = None
    """From a stream's `reward=`."""

    @property
    def token_count(self) -> int:
        return len(self.token_ids)

    @property
    def logprob_sum(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64))


class Failure(Struct, frozen=True):
    """Why a job did not end `done`."""

    code: str
    message: str


ABORTED = Failure("aborted", "a call of /pause, /sleep or /abort_requests has ended it; send it again")
"""A gateway's request expires with this if its answer holds the tokens so far, and otherwise fails with it."""


class ApiResponse(Struct, frozen=True):
    """vLLM's answer to an `ApiRequest`."""

    status: int
    content_type: str
    body: bytes
    versions: list[tuple[int, str]]
    """The version and id of all weights that the engine held while it answered."""
    timing: Timing = Timing()

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


class Delta(_WithArrays, frozen=True, kw_only=True):
    """New output of a streamed job: tokens of one sample or, for an API request, bytes of the response."""

    sample: int = 0
    token_ids: Tokens = NO_TOKENS
    logprobs: Logprobs = np.frombuffer(b"", np.float32)
    restarted: bool = False
    """The sample began again: discard what it had streamed before this."""
    data: bytes = b""


class Mark(Struct, frozen=True, array_like=True):
    """What the next turn's prompt, as the template renders it, must begin with if it is to continue this one."""

    length: int
    checksum: str
    """This covers the first `length` tokens of the rendered prompt."""
    tail: int
    """The rest of it, which the next tokenisation may merge with the reply. It also ends the real prompt."""


class Join(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a turn's prompt stands to the tokens of the turn before it."""

    after: After | None = None
    shared: int = 0
    """So many leading tokens are the same in both."""
    omitted: int = 0
    """So many leading tokens are not in `Result.prompt_ids`. It is 0 in the results that a client returns."""
    in_job: bool = False
    """The stored result leaves out the other prompt tokens too, since they are its job's prompt."""
    checksum: str = ""
    """This covers the whole prompt and the sampled tokens."""
    mark: Mark | None = None
    rewritten: str | None = None
    """Why the prompt does not begin with all tokens of the turn before."""
    images: list[str] = []
    """The digests of all the images in the whole prompt."""


class Result(_WithArrays, frozen=True, kw_only=True):
    """How a job ended."""

    id: str
    status: TerminalState
    error: Failure | None = None
    prompt_ids: Tokens
    rollouts: list[Rollout] = []
    meta: Any = None
    worker: str | None = None
    attempts: int = 0
    run: int = 1
    """This counts up each time `retry` starts the id again."""
    model: str | None = None
    logprobs_mode: str | None = None
    moe_layers: list[int] = []
    """The layers of `Rollout.experts` that have a router. The others hold 0."""
    experts_start: int = 0
    adapter: str | None = None
    adapter_version: int | None = None
    session: str | None = None
    tag: str | None = None
    fingerprint: str | None = None
    """It identifies the engine by vLLM's release, its parallel sizes and a hash of its configuration."""
    response: ApiResponse | None = None
    adapter_weights_id: str | None = None
    sampling: Sampling | None = None
    """The settings that the engine sampled with, after all defaults. Of an API request's grammar, it says nothing."""
    constrained: bool = False
    """Whether any token of a rollout is `constrained`."""
    join: Join | None = None
    prompt_text: str | None = None
    """If the job asked for it, the text of `prompt_ids`, with the chat template's markers."""
    images: list[bytes] = []
    """The image files that the model was shown, in the order of their placeholders in `prompt_ids`."""
    mm_processor_kwargs: dict[str, Any] = {}
    """The options with which the engine processed those images."""
    other_media: list[str] = []
    """The kinds of media, such as `audio`, that the model read and that the result does not hold."""
    model_type: str | None = None
    """The `model_type` in the model's config.json, from which `collate` knows what a packed row needs."""
    tokenizer: str | None = None
    """A hash of the tokenizer's vocabulary. A teacher must have the same."""
