"""One record of each kind, with every field of format 1 set. tests/fixtures/format1 holds their bytes."""

import numpy as np
from msgspec.structs import replace

from rollq import ApiRequest, ApiResponse, Failure, Job, Result, Rollout, Sampling, Span, StructuredOutputs
from rollq_schemas.codec.checkpoints import Position
from rollq_schemas.results import SamplingMask, Speculation, Timing, TopLogprobs

SAMPLING = Sampling(
    max_tokens=9, min_tokens=1, temperature=0.5, top_p=0.75, top_k=7, min_p=0.125, presence_penalty=0.25,
    frequency_penalty=0.5, repetition_penalty=1.5, seed=2**40, stop=["é"], stop_token_ids=[2], ignore_eos=True,
    logit_bias={3: -1.0}, allowed_token_ids=[3, 4], blocked_token_ids=[4], bad_words=["no"],
    structured_outputs=StructuredOutputs(regex="a+"), detokenize=True, skip_special_tokens=False,
    include_stop_str_in_output=True, logprobs=1, prompt_logprobs=1,
)  # fmt: skip
TOKEN_JOB = Job(
    id="tokens", prompt=[1, 2, 70_000], sampling=SAMPLING, n=2, priority=-1, adapter="a", session="s", tag="t",
    min_version=1, max_version=9, max_staleness=2, deadline=60.0, experts=True, experts_start=1, meta={"k": [b"v"]},
)  # fmt: skip
TEXT_JOB = Job(id="text", prompt="héllo")
CHAT_JOB = Job(
    id="chat", prompt=[{"role": "user", "content": "hi"}], best_of=2, tools=[{"type": "function"}], chat_template="t",
    chat_template_kwargs={"k": 1}, trace={"traceparent": "00-a-b-01"}, kv_transfer_params={"k": 2},
)  # fmt: skip
API_JOB = Job(id="api", request=ApiRequest("/tokenize", {"prompt": "hi"}, {"x-data-parallel-rank": "0"}), stream=True)


def _ints(*values):
    return np.array(values, np.int32)


def _floats(*values):
    return np.array(values, np.float32)


ROLLOUT = Rollout(
    token_ids=_ints(3, 70_000),
    logprobs=_floats(-0.5, -1.25),
    experts=np.array([[[0, 255]], [[256, 511]], [[1, 2]]], np.uint16),
    text="é",
    finish_reason="stop",
    stop_reason="é",
    versions=[Span(1, "aa11aa11", 0, 1), Span(2, "bb22bb22", 1, 2)],
    timing=Timing(
        redis_queue=0.5, engine_queue=0.25, first_token=1.0, between_tokens=0.125, total=2.0, tokens_per_second=1.0
    ),
    cached_tokens=1,
    continued=1,
    restarted=2,
    top_logprobs=TopLogprobs(_ints([3], [4]), _floats([-0.5], [-np.inf])),
    sampling_mask=SamplingMask(_ints(3, 4, 70_000), _ints(0, 1, 3)),
    prompt_logprobs=_floats(-2, -3),
    prompt_top_logprobs=TopLogprobs(_ints([2], [5]), _floats([-2], [-1])),
    speculation=Speculation(4, 3),
    kv_transfer_params={"k": 3},
    prompt_ids=_ints(1, 2, 3),
)
SIBLING = replace(ROLLOUT, experts=np.array([[[0, 255]], [[256, 511]], [[7, 8]]], np.uint16), stop_reason=2)
RESULT = Result(
    id="tokens", status="expired", error=Failure("stale", "too old"), prompt_ids=_ints(1, 2, 70_000),
    rollouts=[ROLLOUT, SIBLING], meta={"k": [b"v"]}, worker="w-1", attempts=2, run=3, model="m",
    logprobs_mode="processed_logprobs", moe_layers=[0], experts_start=1, adapter="a", adapter_version=4,
    session="s", tag="t", fingerprint="f", response=ApiResponse(200, "application/json", b"{}", [(1, "aa11aa11")]),
)  # fmt: skip
TAILS = [(Position(1, "chain", 0, 0, "aa11aa11", ("cc33cc33", 4)), ROLLOUT)]
