"""What a trainer asks for. The annotations are the checks that a job must pass at submit."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, get_args

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from rollq_schemas.limits import MAX_INT32, MAX_SAMPLES, MAX_TOP_LOGPROBS, MAX_VERSION

TokenId = Annotated[int, Meta(ge=0, le=MAX_INT32)]
Count = Annotated[int, Meta(ge=0, le=MAX_INT32)]
Version = Annotated[int, Meta(ge=0, le=MAX_VERSION)]
TopK = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Phrase = Annotated[str, Meta(min_length=1, max_length=10_000)]

if TYPE_CHECKING:
    Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Mapping[str, Any]]
    OptionalPrompt: TypeAlias = Prompt | None
else:
    # msgspec cannot tell the kinds of prompt apart, so the job codec checks them.
    Prompt = OptionalPrompt = Any


class StructuredOutputs(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A constraint on the output. Give exactly one field."""

    json: dict[str, Any] | str | None = None
    regex: Phrase | None = None
    choice: Annotated[list[Phrase], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to sample, under vLLM's `SamplingParams` names."""

    max_tokens: Annotated[int, Meta(ge=1, le=MAX_INT32)] | None = None
    """It defaults to the context that is left, and is capped to that."""
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INT32)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    stop: Phrase | list[Phrase] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool = False
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-1e9, le=1e9)]] | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    blocked_token_ids: list[TokenId] | None = None
    """These are never sampled. vLLM has no such field."""
    bad_words: list[Phrase] | None = None
    structured_outputs: StructuredOutputs | None = None
    detokenize: bool | None = None
    """Whether to fill `Rollout.text`. By default, for text and chat prompts only."""
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs: TopK = 0
    """How many of the likeliest tokens to report per position, beside the sampled one."""
    prompt_logprobs: TopK | None = None
    """0 scores the prompt's own tokens; k adds the k likeliest per position."""
    thinking_token_budget: Count | None = None
    """The engine ends the model's reasoning after so many tokens. It needs vLLM's `--reasoning-parser`."""


Route = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/score",
    "/score",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/audio/transcriptions",
    "/tokenize",
    "/detokenize",
    "/v1/messages",
    "/v1/chat/completions/batch",
    "/inference/v1/generate",
    "/invocations",
    "/cohere/v2/chat",
    "/generative_scoring",
    "/v1/decisions",
    "/v1/systemone",
    "/classify",
    "/pooling",
    "/v2/embed",
    "/v1/audio/translations",
    "/v1/messages/count_tokens",
    "/v1/messages/render",
    "/v1/chat/completions/render",
    "/v1/chat/completions/derender",
    "/v1/completions/render",
    "/v1/completions/derender",
    "/v1/responses/render",
    "/cohere/v2/chat/render",
]
TOKEN_ROUTE: Route = "/inference/v1/generate"
ANTHROPIC_ROUTE: Route = "/v1/messages"
COUNT_ROUTE: Route = "/v1/messages/count_tokens"
RESPONSES_ROUTE: Route = "/v1/responses"
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""The names under which the APIs limit an answer's tokens."""
# These never reach the engine, so a worker answers them even while it takes no jobs.
WORKER_ROUTES = ("/version", "/server_info", "/tokenizer_info", "/inference/v1/render_fingerprint")
INFORMATION_ROUTES = (*WORKER_ROUTES, "/openapi.json")
TOKENIZER_ROUTES = tuple(path for path in get_args(Route) if path.endswith(("tokenize", "render", "count_tokens")))

RequestHeader = Literal["content-type", "x-data-parallel-rank"]


class ApiRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An OpenAI-style request, which vLLM's own serving code answers inside a worker."""

    path: Route
    body: dict[str, Any] | bytes
    """JSON, or a multipart form with its `content-type` in `headers`."""
    headers: dict[RequestHeader, Annotated[str, Meta(pattern=r"^[ -~]{1,256}\Z")]] = {}


After = tuple[str, str]
"""An earlier turn: its job's id, and the checksum of its tokens, since an id can be used again."""


class Turn(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a job goes on from an earlier one. Its prompt, or its request's messages, are then only what is new."""

    after: After | None = None
    same_preamble: bool = False
    """The request leaves out the tools and instructions, which are the earlier turn's."""
    echoes: bool = False
    """The new messages begin with the earlier turn's reply, as it was given."""
    whole: bool = False
    """The job and its result leave nothing out, and a request is sampled as its body says."""
    made_by: list[tuple[Version, str]] = []
    """The versions and ids of the weights of earlier turns, which count toward `max_staleness`."""
    kept: Count | None = None
    """The request's messages come after only so many of the earlier turn's, and not after all."""
    forks: bool = False
    """Another turn already follows the earlier one, so this one starts a branch."""


class Scoring(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The tokens of a job's prompt that are to be scored. Its one rollout holds them as if it had sampled them."""

    spans: Annotated[list[tuple[Count, Count]], Meta(min_length=1)]
    """These are half-open and in order, and the last one ends with the prompt."""
    top_k: TopK = 0
    top_ids: bytes | None = None
    """`[tokens, top_k]` as little-endian int32: the ids to report in place of the likeliest."""
    tokenizer: str | None = None
    """The `Result.tokenizer` of the model that sampled them."""

    def positions(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(start, end) for start, end in self.spans])

    def named_ids(self) -> NDArray[np.int32] | None:
        return None if self.top_ids is None else np.frombuffer(self.top_ids, "<i4").reshape(-1, self.top_k)


def new_id() -> str:
    return os.urandom(16).hex()


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One prompt, to be sampled `n` times on one worker, or one API request."""

    id: str = field(default_factory=new_id)
    prompt: OptionalPrompt = None
    """Token ids, text or chat messages. Give this or `request`."""
    sampling: Sampling = Sampling()
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    priority: Annotated[int, Meta(ge=-MAX_INT32, le=MAX_INT32)] = 0
    """A job with a lower number runs first."""
    adapter: str | None = None
    session: str | None = None
    """Jobs of one session prefer the worker that ran the last one."""
    tag: str | None = None
    """Tags get equal shares of the fleet, and are counted and cancelled together."""
    min_version: Version | None = None
    """The job waits until the base weights have reached this version."""
    max_version: Version | None = None
    """It expires before it would get a token from a later one."""
    max_staleness: Version | None = None
    """It expires once its oldest token is more versions behind than this, or a rollback has undone its weights."""
    deadline: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Seconds from acceptance."""
    experts: bool | None = None
    """With None, rollouts have experts if the model does. True fails the job without them; False leaves them out."""
    experts_start: Count = 0
    """Leading prompt positions whose expert rows the caller already has."""
    meta: Any = None
    """The result returns this untouched."""
    best_of: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] | None = None
    """Sample this many, and return the `n` with the highest logprob sums."""
    tools: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    """Workers take it only with vLLM's `--trust-request-chat-template`."""
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool = False
    """Store output as it grows, for `Client.stream`. An API request streams if its body says so."""
    request: ApiRequest | None = None
    trace: dict[Literal["traceparent", "tracestate"], Annotated[str, Meta(pattern=r"^[ -~]{1,512}\Z")]] | None = None
    """W3C trace context, handed to the engine."""
    kv_transfer_params: dict[str, Any] | None = None
    turn: Turn | None = None
    """Sessions and episodes set this."""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Jobs share a prefix cache only if they have the same salt."""
    expected_tokens: Count | None = None
    """A guess at a rollout's length. Of the jobs that are submitted together, the longest start first."""
    prompt_text: bool = False
    """Whether to fill `Result.prompt_text`."""
    images: list[Any] | None = None
    """The images of a prompt of token ids, in the order of their placeholders."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """Options for the model's image processor."""
    scoring: Scoring | None = None
    """`Client.score` sets this."""

    # Python would otherwise iterate over a job by `__getitem__`.
    __iter__ = None

    def __getitem__(self, key: Any) -> Any:
        """`job[key]` is `job.meta[key]`, so one function can name the environment of a job and of a task."""
        return self.meta[key]


def sample_count(job: Job) -> int:
    """The slots that a job takes."""
    if job.request is None:
        return job.best_of or job.n
    asked = job.request.body.get("n") if isinstance(job.request.body, dict) else None
    return min(max(asked, 1), MAX_SAMPLES) if isinstance(asked, int) else 1


def is_streamed(job: Job) -> bool:
    body = job.request.body if job.request else None
    return job.stream or (isinstance(body, dict) and body.get("stream") is True)
