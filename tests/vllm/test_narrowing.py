"""Tokens that a grammar or a thinking budget has narrowed or forced, on real vLLM."""

import json

import pytest
import transformers

from rollq import ApiRequest, Job, RollqError, Sampling, StructuredOutputs, collate
from tests.support.agents import DIALECTS, in_dialect, only_episode, user
from tests.support.models import EOS, assert_rows_match
from tests.support.narrowing import (
    END,
    THINK,
    TOKENIZER,
    assert_the_loss_is_true,
    check_a_budget,
    check_grammars,
    marks,
)
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT, SMOLLM, environment_of
from tests.support.waiting import until_job
from tests.vllm.test_api import HELLO, NO_SPACE, SCHEMA, TOOL


async def test_only_real_choices_of_a_grammar_are_in_the_loss(dense):
    model = await dense.serve()
    first, *_ = await check_grammars(dense.client)
    assert_the_loss_is_true(model, first)


async def test_a_named_tool_and_a_response_format_leave_one_choice(moe):
    shape = {"response_format": {"type": "json_schema", "json_schema": {"name": "report", "schema": SCHEMA}}}
    named = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "report"}}}
    body = {"messages": HELLO, "logit_bias": NO_SPACE, "max_tokens": 200, "n": 2}
    jobs = [Job(request=ApiRequest("/v1/chat/completions", body | form)) for form in (shape, named)]
    for result in await (await moe.client.submit(jobs)).results(120):
        batch = collate([result], pad_id=0)
        for row in range(2):
            # The first letter decides between true and false.
            assert TOKENIZER.decode(batch.input_ids[row, batch.loss_mask[row]]) in ("t", "f")


async def test_a_thinking_budget_forces_only_the_end_of_the_reasoning(dense):
    await check_a_budget(dense.client, await dense.serve())


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_an_episode_keeps_its_thinking_budget(dense, dialect):
    model, budget = await dense.serve(), {"thinking_token_budget": 2}
    fields = (
        {"thinking": {"type": "enabled", "budget_tokens": 1024}} if dialect == "messages" else {"extra_body": budget}
    )
    # The budget counts from the mark in the prompt, after which the templates add 2 or 12 tokens.
    after = 12 if dialect == "completions" else len(TOKENIZER.encode("<|end|><assistant>"))
    text = "<think>" + "x" * (1024 - after - 3) if dialect == "messages" else "<think>"
    budget["thinking_token_budget"] = after + 3

    async def solve(episode, task):
        await in_dialect(dialect, episode.base_url, length=2000, fields=fields)([user(text)])
        return 1

    episode = await only_episode(dense.client, solve, sampling=Sampling(max_tokens=5, seed=1, ignore_eos=True))
    (rollout,) = episode.turns[0].rollouts
    assert marks(rollout) == "...f." and rollout.token_ids[3] == END
    assert_rows_match(model, collate([episode], pad_id=0))


async def test_a_budget_that_the_engine_cannot_enforce_is_refused(moe):
    episode = await moe.client.episode(sampling=Sampling(max_tokens=4))
    with pytest.raises(RollqError, match="--reasoning-parser"):
        await episode.chat([user("hi")], thinking_token_budget=2)


async def test_the_marks_survive_a_requeue(dense):
    """Short samples are stored whole, long ones of a grammar begin again, and those of a budget go on."""
    model, client = dense.models[0], dense.client
    # With these weights the seed gives both lengths, whichever tests have run before.
    await client.update_weights(0, dense.first_folder, rollback=True)
    form = StructuredOutputs(regex="(a[xy]{20}|b[xy]{600})c")
    settings = {"max_tokens": 600, "ignore_eos": True, "logit_bias": {END: -100, THINK: -100}}
    jobs = [Job(prompt=[END], n=6, sampling=Sampling(structured_outputs=form, seed=1))]
    for budget in (5, 590):
        body = settings | {"prompt": [THINK], "thinking_token_budget": budget, "stream": True}
        jobs += [Job(prompt=[THINK], sampling=Sampling(**settings, thinking_token_budget=budget))]
        jobs += [Job(request=ApiRequest("/v1/completions", body))]
    # The worker builds vLLM's routes at its first request, and the other jobs would end meanwhile.
    await (await client.submit(Job(request=ApiRequest("/v1/completions", {"prompt": [1]})))).results(120)
    batch = await client.submit(jobs)
    for id, tokens in zip(batch.ids, (6 * 25, 10, 10, 10, 10), strict=True):
        await until_job(client, id, lambda job, tokens=tokens: job.tokens > tokens, 120)
    await client.pause("handback")
    await client.resume()
    formed, *thought = await batch.results(240)
    assert {(marks(one), one.restarted) for one in formed.rollouts} == {("c" * 21 + "ff", 0), ("c" * 601 + "ff", 1)}
    assert_the_loss_is_true(model, formed)
    for result, budget in zip(thought, (5, 5, 590, 590), strict=True):
        assert (marks(result.rollouts[0]), result.rollouts[0].continued) == (("." * budget + "f").ljust(600, "."), 1)


@pytest.mark.extra_models
@pytest.mark.parametrize(("build", "backend"), [("official", "xgrammar"), ("rebuild", "guidance")])
async def test_reasoning_before_a_grammar_is_free(own_rig, build, backend):
    rig = own_rig("dense", environment=environment_of(build, async_scheduling=True))
    await rig.start_worker("--reasoning-parser", "deepseek_r1", "--structured-outputs-config.backend", backend)
    # To guidance, an added token is no spelling of any text.
    await check_grammars(rig.client, with_spellings=backend == "xgrammar")
    await check_a_budget(rig.client, rig.models[0])
    form = StructuredOutputs(regex="a[xy]")
    sampling = Sampling(max_tokens=20, thinking_token_budget=4, structured_outputs=form, seed=2)
    (result,) = await rig.client.generate([[THINK]], sampling, timeout=240)
    assert marks(result.rollouts[0]) == "....ffcf" and result.rollouts[0].token_ids[-1] == EOS
    assert_the_loss_is_true(rig.models[0], result)


@pytest.mark.extra_models
async def test_every_spelling_of_forced_text_is_forced_with_a_real_tokenizer(client, fleet):
    await fleet.spawn(
        client, *ENGINE_FLAGS, "--max-model-len", "512", engine="vllm", model=SMOLLM, environment=ENVIRONMENT
    )
    name, revision = SMOLLM.split("@")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    form = StructuredOutputs(regex=r'\{"classification": "(positive|negative)", "explanation": "unnecessary"\}')
    sampling = Sampling(max_tokens=80, temperature=2, structured_outputs=form, seed=0)
    (result,) = await client.generate([[user("Classify: fine")]], sampling, n=16, timeout=240)
    batch = collate([result], pad_id=0)
    assert len({one.token_count for one in result.rollouts}) > 2
    for row, rollout in enumerate(result.rollouts):
        (choice,) = batch.input_ids[row, batch.loss_mask[row]]
        assert json.loads(rollout.text)["classification"].startswith(tokenizer.decode([choice]))
