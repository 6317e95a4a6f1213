"""Episodes of Qwen3, Qwen3.5 and gpt-oss, with their own templates and vLLM's parsers, in each API.

The models are tiny and random. `forced_tokens.py` chooses what they say, and leaves their logprobs as they are.
"""

import asyncio
import json
import re
import shutil
import signal
from typing import NamedTuple

import anthropic
import openai
import pytest
import transformers

from rollq import Client, Sampling, collate
from tests.support.agents import sdk, stream_of, user
from tests.support.families import make_family, save_as_on_the_hub
from tests.support.models import assert_rows_match
from tests.support.templates import TEMPLATES
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.vocabularies import HARMONY_VOCABULARY, give_qwens_markers, harmony_folder
from tests.support.waiting import freeze_after_progress, until
from tests.support.workers import Fleet

pytestmark = pytest.mark.extra_models

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "n": {"type": "integer"}, "s": {"type": "string"}},
}
ARGUMENTS = {"on": True, "n": None, "s": "é"}
TEMPERATURE = 0.8
CONTEXT = 4096


class Family(NamedTuple):
    parsers: tuple[str, str]
    thought: str
    call: str
    """A call with `ARGUMENTS`, which is spelled otherwise than the template would."""
    answer: str
    malformed: list[str]


def hermes(arguments):
    return f'<tool_call>{{"arguments":{arguments},"name":"set"}}</tool_call><|im_end|>'


def xml(**arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=set>\n{parameters}</function>\n</tool_call><|im_end|>"


def harmony(arguments, recipient="functions.set"):
    return f"<|channel|>commentary to={recipient} <|constrain|>json<|message|>{arguments}<|call|>"


SPELLED = '{"on":true,"n":null,"s":"\\u00e9"}'
FAMILIES = {
    "qwen3-moe": Family(
        ("qwen3", "hermes"),
        "<think>\nHmm\n</think>\n\n",
        hermes(SPELLED),
        "Done<|im_end|>",
        [*map(hermes, ("[1]", '{"n":NaN}', '{"s":"\\ud800"}', "{")), "<|im_end|>", '<tool_call>{"name":"s'],
    ),
    "qwen3.5": Family(
        ("qwen3", "qwen3_coder"),
        "Hmm\n</think>\n\n",
        xml(on="true", n="null", s="é"),
        "Done<|im_end|>",
        [xml(n="NaN", on="["), "<tool_call><function=></tool_call><|im_end|>", "<|im_end|>", xml(s="cut off")[:40]],
    ),
    "gpt-oss": Family(
        ("openai_gptoss", "openai"),
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant",
        harmony(SPELLED),
        "<|channel|>final<|message|>Done<|return|>",
        [
            *(harmony("{"), harmony("{}", "browser.open"), harmony("{}", "other")),
            *("<|channel|>odd<|message|>a<|end|>b<|return|>", "<|return|>", harmony("{}")[:24]),
        ],
    ),
}


class Policy:
    def __init__(self, name, client, folder, build="rebuild"):
        self.name, self.family, self.client, self.folder = name, FAMILIES[name], client, folder
        self.script, self.environment = folder / "tokens.json", environment_of(build)
        if name == "gpt-oss":
            self.model = make_family(name, 0, vocab_size=HARMONY_VOCABULARY, eos_token_id=[200_002, 200_012])
            for layer in self.model.model.layers:
                # The CPU kernel of vLLM 0.30 takes these only in bfloat16.
                layer.self_attn.sinks.data = layer.self_attn.sinks.data.bfloat16().float()
            start = save_as_on_the_hub(name, self.model, folder / "model")
            for file in harmony_folder().glob("tokenizer*.json"):
                shutil.copy(file, start)
            (start / "chat_template.jinja").write_text(TEMPLATES["gptoss"])
            self.environment |= {"TIKTOKEN_ENCODINGS_BASE": str(harmony_folder())}
        else:
            self.model = make_family(name, 0, max_position_embeddings=CONTEXT)
            start = save_as_on_the_hub(name, self.model, folder / "model")
            give_qwens_markers(start, TEMPLATES["qwen3" if name == "qwen3-moe" else "qwen3_5_think"])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(start)

    async def start(self, fleet):
        self.will_say("")
        reasoning, tools = self.family.parsers
        flags = (*ENGINE_FLAGS, "--max-model-len", str(CONTEXT), "--limit-mm-per-prompt.video", "0")
        flags += ("--reasoning-parser", reasoning, "--enable-auto-tool-choice", "--tool-call-parser", tools)
        flags += ("--worker-extension-cls", "tests.vllm.forced_tokens.Extension", "--served-model-name", "policy")
        options = {"engine": "vllm", "model": self.folder / "model", "slots": 2, "cap_max_tokens": "true"}
        options |= {"lease": 10, "checkpoint_interval": 0.1}
        environment = self.environment | {"FORCED_TOKENS": str(self.script)}
        self.fleet = fleet
        self.worker = await fleet.spawn(self.client, *flags, environment=environment, **options)

    def will_say(self, text):
        """Returns the tokens. Left to itself, the model goes on at random after them."""
        self.script.write_text(json.dumps(tokens := self.tokenizer.encode(text, add_special_tokens=False)))
        return tokens

    async def run(self, solve):
        options = {"group_size": 1, "sampling": Sampling(temperature=TEMPERATURE, max_tokens=200), "timeout": 300}
        (((episode,),),) = [groups async for groups in stream_of(self.client, [0], solve, **options)]
        assert (episode.error, episode.reward) == (None, 1)
        return episode

    def assert_exact(self, episode, said):
        batch = collate([episode], pad_id=0)
        assert batch.input_ids[batch.loss_mask.astype(bool)].tolist() == said and not batch.constrained.any()
        assert_rows_match(self.model, batch, TEMPERATURE)


@pytest.fixture(scope="module")
async def policy(request, shared_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    async with Client(shared_server.url, folder.name) as client, Fleet(shared_server.url, folder.name, folder) as fleet:
        await (policy := Policy(request.param, client, folder)).start(fleet)
        yield policy


class Chat:
    """Each of these agents sends back what it gets, answers every tool call, and returns the calls' arguments."""

    def __init__(self, episode):
        self.api, self.messages = sdk(episode.base_url, max_retries=0), [user("hi")]

    async def step(self, limit):
        tools = [{"type": "function", "function": {"name": "set", "parameters": SCHEMA}}]
        answer = await self.api.chat.completions.create(
            model="policy", messages=self.messages, tools=tools, max_tokens=limit
        )
        calls = (reply := answer.choices[0].message).tool_calls or []
        self.messages.append(reply.model_dump(exclude_none=True))
        self.messages += [{"role": "tool", "tool_call_id": call.id, "content": "It is set"} for call in calls]
        return [call.function.arguments for call in calls]


class Responses(Chat):
    async def step(self, limit):
        tools = [{"type": "function", "name": "set", "parameters": SCHEMA}]
        answer = await self.api.responses.create(
            model="policy", input=self.messages, tools=tools, max_output_tokens=limit
        )
        calls = [item for item in answer.output if item.type == "function_call"]
        self.messages += [item.model_dump(exclude_none=True) for item in answer.output]
        self.messages += [{"type": "function_call_output", "call_id": c.call_id, "output": "It is set"} for c in calls]
        return [call.arguments for call in calls]


class Messages:
    def __init__(self, episode):
        self.api = anthropic.AsyncAnthropic(base_url=episode.base_url.removesuffix("/v1"), api_key="-", max_retries=0)
        self.messages = [user("hi")]

    async def step(self, limit, **fields):
        fields = {"thinking": {"type": "enabled", "budget_tokens": 1024}} | fields
        tools = [{"name": "set", "input_schema": SCHEMA, "strict": True}]
        fields = {"tools": tools, "tool_choice": {"type": "auto"}} | fields
        async with self.api.messages.stream(
            model="policy", messages=self.messages, max_tokens=limit, **fields
        ) as events:
            blocks = (await events.get_final_message()).content
        calls = [block for block in blocks if block.type == "tool_use"]
        self.messages.append({"role": "assistant", "content": blocks})
        if calls:
            self.messages.append(
                user([{"type": "tool_result", "tool_use_id": c.id, "content": "It is set"} for c in calls])
            )
        return [json.dumps(call.input) for call in calls]


class Completions(Chat):
    async def step(self, limit):
        prompt = "".join(message["content"] for message in self.messages)
        answer = await self.api.completions.create(
            model="policy", prompt=prompt, max_tokens=limit, stop="\nResult:", temperature=0
        )
        self.messages.append({"content": answer.choices[0].text})


# These begin in the same order, so that pytest starts each family's engine once.
ONE_FAMILY, BOTH_QWENS, ALL_FAMILIES = (
    pytest.mark.parametrize("policy", [*FAMILIES][:count], indirect=True) for count in (1, 2, 3)
)
AGENTS = pytest.mark.parametrize("kind", [Chat, Responses, Messages])


@ALL_FAMILIES
@AGENTS
async def test_a_tool_loop_is_one_row_and_dropped_reasoning_begins_another(policy, kind):
    family, said = policy.family, []

    async def solve(episode, task):
        agent = kind(episode)
        for _ in range(2):
            said.extend(policy.will_say(family.thought + family.call))
            assert [json.loads(arguments) for arguments in await agent.step(2000)] == [ARGUMENTS]
        for _ in range(2):
            said.extend(policy.will_say(family.thought + family.answer))
            assert not await agent.step(2000)
            agent.messages.append(user("thanks"))
        return 1

    episode = await policy.run(solve)
    assert [len(branch.turns) for branch in episode.branches] == [3, 1]
    loop, later = (policy.tokenizer.decode(branch.token_ids) for branch in episode.branches)
    assert (loop.count("Hmm"), loop.count("It is set"), later.count("Hmm"), later.count("It is set")) == (3, 2, 1, 2)
    assert re.search("the chat template.* the model had '[^']*Hmm", episode.branches[1].reason)
    policy.assert_exact(episode, said)


@ALL_FAMILIES
@AGENTS
async def test_a_malformed_reply_is_answered_and_can_be_sent_back(policy, kind):
    said = []

    async def solve(episode, task):
        agent = kind(episode)
        for reply in (*policy.family.malformed, policy.family.answer):
            said.extend(tokens := policy.will_say(reply if len(reply) < 12 else policy.family.thought + reply))
            if not await agent.step(len(tokens)):
                agent.messages.append(user("What?"))
        return 1

    episode = await policy.run(solve)
    assert [token for turn in episode.turns for token in turn.rollouts[0].token_ids] == said


@ONE_FAMILY
async def test_thinking_is_switched_as_asked_and_a_demanded_form_is_marked(policy):
    async def solve(episode, task):
        policy.will_say("Done<|im_end|>")
        for kind in ("disabled", "adaptive"):
            await Messages(episode).step(9, thinking={"type": kind}, extra_body={"temperature": 0, "top_k": 1})
        policy.will_say("")
        form = {"format": {"type": "json_schema", "schema": {"const": "yes"}}}
        no_tools = dict.fromkeys(("tools", "tool_choice"), anthropic.omit)
        await Messages(episode).step(9, thinking={"type": "disabled"}, output_config=form, **no_tools)
        await Messages(episode).step(9, thinking={"type": "disabled"}, tool_choice={"type": "any"})
        agent = Messages(episode)
        return (await agent.api.messages.count_tokens(model="policy", messages=agent.messages)).input_tokens > 0

    turns = (await policy.run(solve)).turns
    off, on = (policy.tokenizer.decode(turn.prompt_ids) for turn in turns[:2])
    assert off.endswith("<think>\n\n</think>\n\n") and on.endswith("assistant\n")
    assert (turns[0].sampling.temperature, turns[0].sampling.top_k) == (TEMPERATURE, 0)
    assert [turn.constrained for turn in turns] == [False, False, True, True]
    assert policy.tokenizer.decode(turns[2].rollouts[0].token_ids).startswith('"yes"')


@BOTH_QWENS
async def test_a_system_message_in_the_middle_stays_there_if_the_template_allows(policy):
    async def solve(episode, task):
        agent = Messages(episode)
        policy.will_say(policy.family.thought + policy.family.call)
        for _ in range(2):
            await agent.step(2000, system="Be brief.")
            agent.messages.append({"role": "system", "content": "The folder has changed."})
        return 1

    episode = await policy.run(solve)
    assert "The folder has changed." in policy.tokenizer.decode(episode.branches[-1].token_ids)
    assert len(episode.branches) == (2 if policy.name == "qwen3.5" else 1)


@ALL_FAMILIES
@pytest.mark.parametrize("kind", [Chat, Responses, Messages, Completions])
async def test_an_overflow_leaves_the_reward_standing(policy, kind):
    async def solve(episode, task):
        policy.will_say(policy.family.thought + policy.family.answer)
        await (agent := kind(episode)).step(32_000)
        agent.messages.append(user("x " * CONTEXT))
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
            await agent.step(32_000)
        return 1

    assert (await policy.run(solve)).truncated == "context_length"


@BOTH_QWENS
async def test_completions_of_a_growing_text_are_one_row(policy):
    said = []

    async def solve(episode, task):
        agent = Completions(episode)
        for reply, limit in (
            ("Act\nResult:", 50),
            ("I am cut off after more than sixteen tokens", 43),
            ("<|im_end|>", 9),
        ):
            said.extend(policy.will_say(reply))
            await agent.step(limit)
            agent.messages.append(user("\nResult: fine\n"))
        return 1

    episode = await policy.run(solve)
    (branch,) = episode.branches
    assert policy.tokenizer.decode(branch.token_ids).startswith("hiAct\nResult: fine\nI am cut off")
    policy.assert_exact(episode, said)


@ONE_FAMILY
async def test_turns_go_on_from_their_tokens_when_a_worker_is_killed(policy):
    client = policy.client

    async def solve(episode, task):
        await (Messages, Completions)[task](episode).step(1500)
        return 1

    async def running():
        jobs = [job.id for job in await client.jobs() if job.state == "running"]
        return len(jobs) == 2 and jobs

    async def episodes():
        sampling = Sampling(temperature=TEMPERATURE, ignore_eos=True)
        stream = stream_of(client, [0, 1], solve, group_size=1, batch_size=2, sampling=sampling, timeout=300)
        return [episode async for groups in stream for (episode,) in groups]

    policy.will_say("")
    ended = asyncio.create_task(episodes())
    await freeze_after_progress(client, await until(running))
    policy.worker.signal(signal.SIGKILL)
    await policy.start(policy.fleet)
    await client.resume()
    rollouts = [episode.turns[0].rollouts[0] for episode in await ended]
    assert [(one.token_count, one.continued, one.restarted) for one in rollouts] == [(1500, 1, 0)] * 2
    assert_rows_match(policy.model, collate(await ended, pad_id=0), TEMPERATURE)


async def test_a_tool_loop_with_a_budget_for_thinking_is_one_row_on_the_newest_release(client, fleet, tmp_path):
    await (policy := Policy("gpt-oss", client, tmp_path, "official")).start(fleet)
    said = []

    async def solve(episode, task):
        agent = Messages(episode)
        for reply in (policy.family.call, policy.family.answer):
            said.extend(policy.will_say(policy.family.thought + reply))
            await agent.step(2000)
        return 1

    episode = await policy.run(solve)
    assert [len(branch.turns) for branch in episode.branches] == [2]
    policy.assert_exact(episode, said)
