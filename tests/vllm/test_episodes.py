"""Agents on real vLLM, through unmodified clients. Every row is checked against one forward pass of transformers."""

import asyncio
import json
import random

import agents
import openai
import pytest
import torch

from rollq import ApiRequest, Job, RollqError, Sampling, Session, collate
from tests.support.agents import DIALECTS, anthropic_sdk, converse, in_dialect, sdk, stream_of, user
from tests.support.gateway import gateway, root
from tests.support.models import assert_rows_match, make_tokenizer, save_model
from tests.support.templates import TEMPLATES, TOOLS
from tests.support.vllm_flags import PARSERS

COOL = Sampling(max_tokens=160, temperature=0.5)
CALL = '<tool_call>{"name":"weather","arguments":{"city":"%s"}}</tool_call>'


def teach(model):
    """It calls two tools at once, with other spacing than its template's, and then answers. Cities are random."""
    chance, encode = random.Random(0), make_tokenizer().encode
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(130):
        texts = [
            f"<user>hi<|end|><assistant>{CALL % a}{CALL % b}<|end|><tool>rain<|end|><tool>rain<|end|>"
            f"<assistant>wet {c}<|end|>"
            for a, b, c in (chance.choices("abc", k=3) for _ in range(3))
        ]
        tokens = torch.tensor([encode(text) for text in texts])
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
async def caller(moe):
    version, model = moe.next_model()
    await asyncio.to_thread(teach, model)
    await moe.client.update_weights(version, save_model(model, moe.fleet.folder / "caller"), rollback=True)
    return model


async def run(rig, solve, sampling=COOL, **options):
    ((group,),) = [groups async for groups in stream_of(rig.client, [0], solve, sampling=sampling, **options)]
    assert [episode.error for episode in group] == [None] * len(group)
    return group


def assert_one_row_each(model, group):
    for episode in group:
        assert [(branch.reason, len(branch.turns)) for branch in episode.branches] == [(None, 2)]
    batch = collate([group], pad_id=0)
    assert make_tokenizer().decode(batch.input_ids[0]).count('"arguments":{"city":"') == 2
    assert not batch.constrained.any()
    assert batch.logprobs.min() < -0.3 and batch.reward.tolist() == [1] * len(group)
    assert_rows_match(model, batch, COOL.temperature)


@pytest.mark.parametrize("way", ["chat", "sdk", "streamed"])
async def test_a_loop_of_parallel_tool_calls_is_one_row(moe, caller, way):
    async def solve(episode, task):
        async def chat(messages):
            if way == "chat":
                return await episode.chat(messages, tools=TOOLS)
            api, fields = sdk(episode.base_url).chat.completions, {"model": "gpt-5", "tools": TOOLS, "temperature": 2}
            if way == "sdk":
                return (await api.create(messages=messages, **fields)).choices[0].message.model_dump()
            chunks = await api.create(messages=messages, stream=True, **fields)
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in chunks:
                state.handle_chunk(chunk)
            return state.get_final_completion().choices[0].message.model_dump(exclude_none=True)

        reply = await chat([user("hi")])
        for call in reply["tool_calls"]:
            call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=4)
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in reply["tool_calls"]]
        return (await chat([user("hi"), reply, *answers]))["content"].startswith("wet")

    assert_one_row_each(caller, await run(moe, solve))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk_runs_a_tool_loop_as_one_episode(moe, caller, model, streamed):
    # Tracing would send the run to OpenAI.
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather now."""
        return "rain"

    async def solve(episode, task):
        agent = agents.Agent("forecaster", tools=[weather], model=model("policy", sdk(episode.base_url)))
        if not streamed:
            return (await agents.Runner.run(agent, "hi")).final_output.startswith("wet")
        result = agents.Runner.run_streamed(agent, "hi")
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        return text == result.final_output and text.startswith("wet")

    assert_one_row_each(caller, await run(moe, solve))


@pytest.mark.parametrize("way", ["whole", "streamed", "session"])
async def test_anthropics_sdk_runs_a_tool_loop_as_one_row_while_its_cache_mark_moves(moe, caller, way):
    tool = {"name": "weather", "input_schema": TOOLS[0]["function"]["parameters"]}
    mark = {"cache_control": {"type": "ephemeral"}}

    async def run_agent(url, **fields):
        api, fields = anthropic_sdk(url).messages, {"model": "policy", "tools": [tool], "max_tokens": 32_000} | fields

        async def ask(messages):
            if way == "whole":
                return await api.create(messages=messages, timeout=100, **fields)
            async with api.stream(messages=messages, **fields) as events:
                return await events.get_final_message()

        count = await api.count_tokens(model="policy", messages=[user("hi")], tools=[tool])
        first = await ask([user([{"type": "text", "text": "hi", **mark}])])
        assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", count.input_tokens)
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain", **mark} for call in first.content]
        last = await ask([user("hi"), {"role": "assistant", "content": first.content}, user(results)])
        return last.content[0].text.startswith("wet")

    if way != "session":
        group = await run(moe, lambda episode, task: run_agent(episode.base_url))
    else:
        async with gateway(moe.fleet) as api:
            fields = {"extra_headers": {"X-Session-ID": "claude"}, "extra_body": {"temperature": COOL.temperature}}
            reward = await run_agent(f"{root(api)}/v1", max_tokens=160, **fields)
        await (group := [await moe.client.episode("claude")])[0].finish(reward)
    assert_one_row_each(caller, group)


async def test_a_response_goes_on_from_the_id_of_the_one_before(moe, caller):
    async def solve(episode, task):
        api, fields = (
            sdk(episode.base_url).responses,
            {"model": "m", "tools": [{"type": "function", **TOOLS[0]["function"]}]},
        )
        first = await api.create(input="hi", **fields)
        answers = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in first.output]
        async with api.stream(input=answers, previous_response_id=first.id, **fields) as events:
            return (await events.get_final_response()).output_text.startswith("wet")

    assert_one_row_each(caller, await run(moe, solve))


async def test_a_gateway_session_is_joined_and_its_results_stay_whole(moe, caller):
    fields = {"model": "policy", "tools": TOOLS, "temperature": 0.5, "extra_headers": {"X-Session-ID": "tools"}}
    async with gateway(moe.fleet) as api:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await api.chat.completions.create(messages=[user("hi")], stream=True, **fields):
            state.handle_chunk(chunk)
        reply = state.get_final_completion().choices[0].message.model_dump(exclude_none=True)
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in reply["tool_calls"]]

        await moe.client.pause()
        with pytest.raises(openai.APITimeoutError):
            await api.chat.completions.create(messages=[user("hi"), reply, *answers], timeout=0.5, **fields)
        await moe.client.resume()
        await api.chat.completions.create(messages=[user("hi"), reply, *answers], **fields)

    episode = await moe.client.episode("tools")
    await episode.finish(1)
    assert_one_row_each(caller, [episode])
    results = await moe.client.attach([job.id for job in await moe.client.jobs(session="tools")]).results(30)
    assert results == episode.turns
    assert_rows_match(caller, collate(results, pad_id=0), 0.5)


async def test_replies_of_any_bytes_that_end_in_any_way_are_joined_and_a_retry_shares_their_experts(moe):
    model = await moe.serve()

    async def solve(episode, task):
        messages = await converse(lambda messages: episode.chat(messages, stop=["a", "b", "c"]), task, turns=5)
        await episode.chat(messages[:-1])
        return 1

    group = await run(moe, solve, Sampling(max_tokens=40, seed=0), group_size=8)
    assert [[len(branch.turns) for branch in episode.branches] for episode in group] == [[5, 1]] * 8
    rollouts = [turn.rollouts[0] for episode in group for turn in episode.turns]
    assert {(one.finish_reason, type(one.stop_reason)) for one in rollouts} >= {("length", type(None)), ("stop", str)}
    assert_rows_match(model, collate([group], pad_id=0))


@pytest.mark.parametrize("stream", [False, True])
async def test_completions_of_text_and_of_token_ids_are_joined(moe, stream):
    model = await moe.serve()

    async def solve(episode, task):
        api, ids = sdk(episode.base_url).completions, [1, 2, 3]
        await converse(in_dialect("completions", episode.base_url, stream=stream), task)
        for _ in range(3):
            answer = await api.create(model="policy", prompt=ids, extra_body={"return_token_ids": True})
            ids += [*answer.choices[0].token_ids, 4]
        return 1

    group = await run(moe, solve, Sampling(max_tokens=20, seed=0), group_size=8)
    for episode in group:
        # The text of a reply lacks the token that ended it, so the next prompt is another sequence.
        ends = [number for number in (1, 2) if episode.turns[number - 1].rollouts[0].finish_reason == "stop"]
        reasons = [branch.reason for branch in episode.branches[1:-1]]
        assert reasons == [f"the agent left out a special token of turn {number}, such as its last" for number in ends]
        assert len(episode.branches[-1].turns) == 3
    assert_rows_match(model, collate([group], pad_id=0))


async def test_a_judge_on_another_engine_answers_in_each_dialect_and_makes_no_row(moe, dense):
    model = await moe.serve()

    async def solve(episode, task):
        await converse(episode.chat, task)
        for dialect in DIALECTS:
            await in_dialect(dialect, episode.base_url, model="judge", length=16)([user("hi")])
        return 1

    (episode,) = await run(moe, solve, Sampling(max_tokens=9), group_size=1, models={"judge": dense.client})
    assert [turn.rollouts[0].experts is None for turn in episode.turns] == [False] * 3 + [True] * 4
    assert len(episode.branches) == 1
    assert_rows_match(model, collate([episode], pad_id=0))


async def test_an_overflow_is_named_and_a_grammar_is_marked(moe):
    model, episode = await moe.serve(), await moe.client.episode(sampling=Sampling(max_tokens=20))
    with pytest.raises(RollqError, match="context_length"):
        await episode.chat([user("x" * 5000)])
    await episode.chat([user("free")], top_k=1, logit_bias={"65": 100}, max_tokens=10**6)
    await episode.chat([user("forced")], tools=TOOLS, tool_choice="required")
    assert [turn.constrained for turn in episode.turns] == [False, True]
    assert episode.turns[0].sampling == Sampling(max_tokens=20)
    batch = collate([episode], pad_id=0)
    assert not batch.constrained[0].any() and (batch.constrained[1] == (batch.turn[1] >= 0)).all()
    assert batch.loss_mask[1].sum() < batch.constrained[1].sum()
    episode.branches.pop()
    assert_rows_match(model, collate([episode], pad_id=0))


async def test_reasoning_is_kept_or_its_loss_is_named(dense):
    model, sampling = await dense.serve(), Sampling(max_tokens=12, seed=1)
    reasons = []
    for template, keeps in (("qwen3", True), ("qwen3", False), ("qwen3_6", True)):
        episode = await dense.client.episode(sampling=sampling)
        fields = {"chat_template": TEMPLATES[template], "chat_template_kwargs": {"preserve_thinking": True}}
        reply = await episode.chat([user("hi")], **fields)
        assert reply["reasoning"]
        await episode.chat(
            [user("hi"), reply if keeps else {"role": "assistant", "content": ""}, user("so?")], **fields
        )
        reasons.append(episode.branches[-1].reason)
        assert_rows_match(model, collate([episode], pad_id=0))
    assert reasons[0].startswith("after turn 1, the chat template")
    assert reasons[1:] == ["the agent left out the reasoning of turn 1", None]


async def test_a_session_with_tools_and_a_template_goes_on(dense):
    model = await dense.serve()
    session = Session([user("hi")], tools=TOOLS, chat_template=TEMPLATES["qwen2_5"], chat_template_kwargs={"a": 1})
    for _ in range(3):
        await session.generate(dense.client, Sampling(max_tokens=6, ignore_eos=True), timeout=60)
        session.extend([1, 2])
    assert "weather" in make_tokenizer().decode(session.token_ids)
    assert_rows_match(model, collate([session], pad_id=0))


@pytest.mark.extra_models
async def test_real_templates_and_a_checkpoint_with_sampling_defaults(own_rig):
    rig = own_rig("moe")
    (rig.first_folder / "generation_config.json").write_text('{"top_k": 5, "temperature": 0.5, "eos_token_id": 256}')
    await rig.start_worker("--trust-request-chat-template", *PARSERS)
    body = {"messages": [user("hi")], "max_tokens": 4}
    (plain,) = await (await rig.client.submit(Job(request=ApiRequest("/v1/chat/completions", body)))).results(120)
    assert plain.sampling == Sampling(max_tokens=4, top_k=5, temperature=0.5)

    names = (
        "cohere deepseekv3 gemma3 gemma4 glm4moe gptoss llama3_1 llama3_2 mistral phi3 phi4 qwen2_5 qwen3 qwen3_coder"
    )
    rows = {}
    for name in names.split():
        for tools in (None, TOOLS):
            # Such a model would end its turns with the template's own marker, which this tokenizer does not have.
            episode = await rig.client.episode(sampling=Sampling(max_tokens=12, ignore_eos=True, seed=0))
            await converse(lambda m, e=episode, n=name, t=tools: e.chat(m, chat_template=TEMPLATES[n], tools=t), 0)
            assert_rows_match(rig.models[0], collate([episode], pad_id=0))
            assert all("the chat template" in branch.reason for branch in episode.branches[1:])
            rows[name, bool(tools)] = len(episode.branches)
    print(rows)
    assert list(rows.values()).count(1) >= 20
