"""The engine contract, against the simulated engine and against vLLM in this process."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from rollq import Job, Sampling
from rollq_schemas.control import WeightVersion
from rollq_worker.engines.base import Maintenance, Request
from rollq_worker.host.model import fetch_model, start_engine
from rollq_worker.settings import Settings, StartupError
from tests.support.models import make_model, make_tokenizer, save_model
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT
from tests.support.waiting import until

PROMPT = np.arange(10, 30, dtype=np.int32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_model(make_model("moe", seed), tmp_path_factory.mktemp("moe")) for seed in range(2)]


@pytest.fixture(scope="module", params=["sim", pytest.param("vllm", marks=pytest.mark.vllm)])
async def engine(request, folders, tmp_path_factory):
    if request.param == "sim":
        settings = Settings(engine="sim", sim_step_ms=1, sim_experts="3x2x8", slots=4)
    else:
        settings = Settings(model=str(folders[0]), engine_args=ENGINE_FLAGS, slots=4)
    with mock.patch.dict(os.environ, ENVIRONMENT):
        engine = await start_engine(settings, await fetch_model(settings, tmp_path_factory.mktemp("scratch"), None))
    yield engine
    await engine.close()


def request(max_tokens, earlier=(), experts_start=0, priority=0, **settings):
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True, **settings)
    earlier = np.array(earlier, np.int32)
    return Request(PROMPT, earlier, sampling, max_tokens, sampling.seed, True, experts_start, priority, "salt", None)


async def run(engine, *args, **kwargs):
    return await (await engine.start(request(*args, **kwargs))).outcome()


def publication(version):
    return WeightVersion(version=version, weights_id=f"{version:08}", lineage="")


async def test_an_outcome_has_one_logprob_per_token_and_one_row_per_position_but_the_last(engine):
    rollout = await run(engine, 7)
    assert (rollout.token_ids.dtype, rollout.logprobs.dtype, rollout.experts.dtype) == (np.int32, np.float32, np.uint8)
    assert (len(rollout.token_ids), len(rollout.logprobs), rollout.experts.shape) == (7, 7, (26, 3, 2))
    assert (rollout.finish_reason, type(rollout.text), engine.failure()) == ("length", str, None)
    assert (rollout.logprobs <= 0).all() and (await run(engine, 7, experts_start=None)).experts is None


async def test_seeds_repeat_and_unseeded_samples_differ(engine):
    outcomes = [await run(engine, 16, seed=seed) for seed in (1, 1, 2, None, None)]
    tokens = [rollout.token_ids.tobytes() for rollout in outcomes]
    assert tokens[0] == tokens[1] and len(set(tokens)) == 4


async def test_a_peek_is_a_prefix_and_an_abort_keeps_everything(engine):
    generation = await engine.start(request(3000))
    await until(lambda: generation.count() > 5)
    head, tail = generation.peek(0), generation.peek(3)
    await engine.abort([generation])
    rollout = await generation.outcome()
    count = len(head.token_ids)
    assert np.array_equal(rollout.token_ids[:count], head.token_ids)
    assert np.array_equal(rollout.logprobs[3:count], tail.logprobs)
    assert (rollout.finish_reason, len(rollout.experts)) == ("abort", len(PROMPT) + generation.count() - 1)


async def test_a_peek_never_holds_the_last_token_and_a_late_abort_changes_nothing(engine):
    generation = await engine.start(request(4))
    await until(lambda: generation.count() == 4)
    assert len(generation.peek(0).token_ids) == 3
    await engine.abort([generation])
    assert (await generation.outcome()).finish_reason == "length"


async def test_a_continuation_is_the_rest_of_the_whole(engine):
    whole = await run(engine, 12, temperature=0)
    rest = await run(engine, 12, whole.token_ids[:5], experts_start=24, temperature=0)
    assert np.array_equal(rest.token_ids, whole.token_ids[5:]) and rest.text == whole.text
    assert np.array_equal(rest.experts, whole.experts[24:])


async def test_a_stop_string_is_found_across_the_seam_of_a_continuation(engine):
    (letter,) = (await engine.render(Job(prompt="a"))).tokens
    rest = await run(
        engine, 50, [letter] * 2, stop="aaa", allowed_token_ids=[int(letter)], include_stop_str_in_output=True
    )
    assert (len(rest.token_ids), rest.text, rest.stop_reason) == (1, "aaa", "aaa")


async def test_a_lower_priority_gets_the_next_slot(engine):
    await engine.freeze(clear_cache=False)
    ordinary = [await engine.start(request(3000)) for _ in range(6)]
    urgent = await engine.start(request(3, priority=-1))
    await engine.thaw()
    await urgent.outcome()
    assert ordinary[-1].count() == 0
    await engine.abort(ordinary)


async def test_weights_change_exactly_at_the_count_of_a_freeze(engine, folders):
    before = await run(engine, 200, temperature=0)
    generation = await engine.start(request(200, temperature=0))
    await until(lambda: generation.count() > 3)
    await engine.freeze(clear_cache=True)
    seam = generation.count()
    engine.check_weights(folders[1])
    await engine.load_weights(folders[1], publication(1))
    assert generation.count() == seam < 200
    await engine.thaw()
    mixed = await generation.outcome()
    after = await run(engine, 200, mixed.token_ids[:seam], temperature=0)
    assert np.allclose(mixed.logprobs[:seam], before.logprobs[:seam], atol=1e-4)
    assert np.allclose(mixed.logprobs[seam : seam + 3], after.logprobs[:3], atol=1e-4)
    assert abs(mixed.logprobs[seam] - before.logprobs[seam]) > 1e-3


async def test_nothing_is_generated_until_every_tag_is_awake(engine):
    scores = await engine.score(PROMPT)
    await engine.sleep(1)
    generation = await engine.start(request(3))
    await engine.wake("weights")
    await asyncio.gather(*(engine.ping() if isinstance(engine, Maintenance) else asyncio.sleep(0.01) for _ in range(5)))
    assert generation.count() == 0
    await engine.wake("kv_cache")
    assert len((await generation.outcome()).token_ids) == 3
    assert scores.shape == (19,) and np.allclose(await engine.score(PROMPT), scores, atol=1e-5)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--no-such-flag",), "unrecognized arguments: --no-such-flag"),
        (("--max-model",), "unrecognized arguments"),
        (("--dtype", "float7"), "--dtype"),
        (("--logprobs-mode", "raw_logits"), "gives no logprobs"),
        (("--port", "1"), "--port.*rollq gateway"),
        (("--seed", "0"), "--seed.*repeat each other"),
        (("--enable-eplb",), "--enable-eplb.*wrong slots"),
        (("--default-mm-loras", '{"image": "folder"}'), "--default-mm-loras.*load_adapter"),
        (("--load-format", "dummy"), "--load-format dummy.*other weights"),
        (("--data-parallel-rank", "0"), "--data-parallel-rank.*all the ranks"),
        (("--offload-group-size", "2"), "--offload-group-size"),
        (("--kv-transfer-config", '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'), "ExampleConnector"),
        (("--kv-offloading-backend", "lmcache"), "lmcache.*other weights"),
        (("--speculative-config.rejection_sample_method", "synthetic"), "synthetic.*distribution"),
    ],
)
async def test_a_bad_engine_flag_is_an_error_before_any_download(tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr("rollq_worker.control.sources.fetch", fetch := mock.Mock())
    with mock.patch.dict(os.environ), pytest.raises(StartupError, match=words):
        await fetch_model(Settings(model="lab/policy", engine_args=flags), tmp_path, None)
    fetch.assert_not_called()


@pytest.mark.vllm
def test_engine_flags_reach_vllm(folders):
    from rollq_worker.engines.vllm.launch import engine_args

    flags = "-tp 2 --pipeline-parallel-size 3 --data_parallel_size=4 --quantization fp8 -cc.cudagraph_mode=NONE"
    nested = ("--speculative-config", '{"method": "ngram"}', "--speculative-config.num_speculative_tokens", "2")
    with mock.patch.dict(os.environ):
        args = engine_args(Settings(slots=32, engine_args=(*flags.split(), *nested[:2])), folders[0])
        dotted = engine_args(Settings(engine_args=nested[2:]), folders[0])
    sizes = (args.tensor_parallel_size, args.pipeline_parallel_size, args.data_parallel_size, args.max_num_seqs)
    assert (*sizes, args.quantization, args.compilation_config.cudagraph_mode.name) == (2, 3, 4, 8, "fp8", "NONE")
    assert (args.speculative_config, dotted.speculative_config) == ({"method": "ngram"}, {"num_speculative_tokens": 2})
    assert args.seed != dotted.seed


@pytest.mark.vllm
def test_a_stop_string_in_a_step_of_several_tokens_ends_the_tokens_there():
    from vllm import SamplingParams
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    from rollq_worker.engines.vllm.patches import stop_at_the_first_match

    tokenizer = make_tokenizer()
    origin = SimpleNamespace(
        request_id="a", sampling_params=SamplingParams(stop="bc"), prompt_token_ids=[1], prompt_embeds=None
    )
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, origin)
    stop_at_the_first_match(detokenizer)
    assert detokenizer.update(tokenizer.encode("abcde"), False) == "bc"
    assert (detokenizer.output_token_ids, detokenizer.output_text) == (tokenizer.encode("abc"), "a")
