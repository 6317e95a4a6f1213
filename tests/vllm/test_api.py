"""API requests through the gateway and real vLLM, beside vLLM's own HTTP server and transformers."""

import asyncio
import json
import re
import signal
import sys

import openai
import pytest

from rollq import ApiRequest, Delta, Job, Sampling
from tests.support.audit import versions
from tests.support.gateway import TOKENS, gateway, root, tokens_request
from tests.support.models import adapted, assert_matches, make_tokenizer
from tests.support.servers import free_port
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT, PARSERS
from tests.support.waiting import freeze_after_progress, until, until_job, until_status
from tests.support.workers import BIN

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
# A random model would fill a JSON document with white space for ever.
NO_SPACE = {str(id): -100 for id in make_tokenizer().encode(" \n\t\r")}


@pytest.fixture(scope="module")
async def api(moe):
    async with gateway(moe.fleet) as client:
        yield client


async def answers(api):
    greedy = {"model": "policy", "temperature": 0, "max_tokens": 24}
    chat, short = api.chat.completions.create, greedy | {"max_tokens": 6}
    plain = await chat(messages=HELLO, logprobs=True, **greedy)
    chunks = [chunk async for chunk in await chat(messages=HELLO, stream=True, **greedy)]
    forced = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "report"}}}
    (call,) = (
        (await chat(messages=HELLO, logit_bias=NO_SPACE, **forced, **greedy | {"max_tokens": 200}))
        .choices[0]
        .message.tool_calls
    )
    shape = {"type": "json_schema", "json_schema": {"name": "report", "schema": SCHEMA}}
    document = await chat(messages=HELLO, response_format=shape, logit_bias=NO_SPACE, **greedy)
    completions = await api.completions.create(prompt=["one", "two"], **greedy)
    beams = await api.completions.create(prompt="one", n=3, extra_body={"use_beam_search": True}, **short)
    sampling = {"temperature": 0, "max_tokens": 12, "logprobs": 1}
    tokens = await api.post(root(api) + TOKENS, body=tokens_request(**sampling), cast_to=object)
    (sampled,) = tokens["choices"]
    response = await api.responses.create(model="policy", input="hello", temperature=0, max_output_tokens=16)
    return {
        "chat": (plain.choices[0].message.content, plain.usage.total_tokens),
        "tokens": [entry.token for entry in plain.choices[0].logprobs.content],
        "stream": "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        "tool": (call.function.name, json.loads(call.function.arguments)),
        "schema": json.loads(document.choices[0].message.content),
        "completions": [choice.text for choice in completions.choices],
        "beams": [choice.text for choice in beams.choices],
        "response": response.output_text,
        "token route": [
            *(tokens["model"], tokens["usage"]["total_tokens"], sampled["token_ids"], sampled["finish_reason"]),
            [entry["token"] for entry in sampled["logprobs"]["content"]],
        ],
    }


@pytest.mark.extra_models
async def test_answers_equal_those_of_vllms_own_server(moe, api):
    version, folder = moe.next_checkpoint()
    await moe.client.update_weights(version, folder)
    port = free_port()
    flags = (
        "--served-model-name",
        "policy",
        "--return-tokens-as-token-ids",
        "--logprobs-mode",
        "processed_logprobs",
        "--enable-scale-out",
        *PARSERS,
    )
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, *flags, *ENGINE_FLAGS]
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    server = moe.fleet.run([*command, "--host", "127.0.0.1", "--port", port], ENVIRONMENT | variables)
    ours = await answers(api)
    await until(lambda: "startup complete" in server.log or server.process.poll() is not None, 300)
    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as direct:
        assert ours == await answers(direct)
    server.stop()
    assert ours["stream"] == ours["chat"][0] != "" and len(set(ours["beams"])) > 1
    assert ours["tokens"][0].startswith("token_id:") and ours["tool"][1].keys() == ours["schema"].keys() == {"ok"}


async def test_a_two_turn_chat_leaves_rollouts_that_match_transformers(moe, api):
    options = {"model": "alias", "max_tokens": 20, "extra_headers": {"X-Session-ID": "episode", "X-Rollq-Tag": "agent"}}
    first = await api.chat.completions.create(messages=HELLO, n=2, **options)
    again = [*HELLO, {"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    chunks = [chunk async for chunk in await api.chat.completions.create(messages=again, stream=True, **options)]
    turns = await moe.client.attach([job.id for job in await moe.client.jobs(session="episode")]).results(30)
    assert [(len(turn.rollouts), turn.session, turn.tag) for turn in turns] == [
        (2, "episode", "agent"),
        (1, "episode", "agent"),
    ]
    assert [rollout.text for rollout in turns[0].rollouts] == [choice.message.content for choice in first.choices]
    assert turns[1].rollouts[0].text == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    for turn in turns:
        assert_matches(turn, moe.models)
        assert turn.fingerprint.startswith("vllm-") and turn.rollouts[0].timing.first_token > 0


async def test_a_streamed_request_goes_on_through_an_update(moe, api):
    async def stream(id):
        options = {"extra_body": {"ignore_eos": True}, "extra_headers": {"X-Request-Id": id}}
        return [
            chunk
            async for chunk in await api.completions.create(
                model="policy", prompt="x", max_tokens=500, stream=True, **options
            )
        ]

    reading = asyncio.create_task(stream("updated"))
    await until(lambda: moe.client.jobs(["updated"]))
    await freeze_after_progress(moe.client, ["updated"])
    version, folder = moe.next_checkpoint()
    await moe.client.update_weights(version, folder, mode="interrupt")
    await moe.client.resume()
    chunks, result = await reading, await moe.client.result("updated")
    assert "".join(chunk.choices[0].text for chunk in chunks) == result.rollouts[0].text
    assert versions(result.rollouts[0])[1:] == [version] == [number for number, _ in result.response.versions][1:]
    assert_matches(result, moe.models)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_stops_the_generation(moe, api, stream):
    async def ask():
        answer = await api.completions.create(model="policy", prompt="x", max_tokens=4000, stream=stream, **options)
        return [chunk async for chunk in answer] if stream else answer

    options = {"extra_body": {"ignore_eos": True}, "extra_headers": {"X-Request-Id": f"leaves-{stream}"}}
    asking = asyncio.create_task(ask())
    await until_status(moe.client, lambda status: status.workers[0].kv_usage > 0 and status.running)
    await moe.client.pause("freeze")
    asking.cancel()
    await until_job(moe.client, f"leaves-{stream}", lambda job: job.state == "cancelled")
    # Frozen, so only an abort can free its blocks. A further request makes the engine report again.
    await until_status(moe.client, lambda status: status.workers[0].jobs == 0)
    await moe.client.resume()
    await moe.client.generate([[1]], Sampling(max_tokens=2), timeout=60)
    await until_status(moe.client, lambda status: status.workers[0].kv_usage == 0, timeout=4)


async def test_a_reasoning_parser_splits_the_answer(dense):
    body = {"messages": HELLO, "max_tokens": 5, "ignore_eos": True, "allowed_token_ids": make_tokenizer().encode("a")}
    (result,) = await (await dense.client.submit(Job(request=ApiRequest("/v1/chat/completions", body)))).results(120)
    message = result.response.json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("aaaaa", None)
    assert result.response.timing.total > 0


async def test_errors_have_openais_shape_and_harm_nothing(moe, api):
    chat = api.chat.completions.create
    with pytest.raises(openai.BadRequestError, match="context length"):
        await chat(model="policy", messages=[{"role": "user", "content": "x" * 5000}], stream=True)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        await chat(model="other", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="cannot serve /v1/embeddings"):
        await api.embeddings.create(model="policy", input="x")
    with pytest.raises(openai.BadRequestError, match="data_parallel_rank 5"):
        await chat(model="policy", messages=HELLO, extra_headers={"X-data-parallel-rank": "5"})
    with pytest.raises(openai.BadRequestError, match="chat template"):
        await chat(model="policy", messages=HELLO, extra_body={"chat_template": "x"})
    assert {job.attempts for job in await moe.client.jobs(state="failed")} == {1}
    assert [model.id async for model in api.models.list()] == ["policy", "alias"]


async def test_guided_fields_are_translated_and_max_tokens_is_capped_on_request(moe, dense, api):
    guided = await api.completions.create(model="policy", prompt="x", extra_body={"guided_regex": "[ab]{3}c"})
    assert re.fullmatch("[ab]{3}c", guided.choices[0].text)
    body = {"prompt": [1] * 4090, "max_tokens": 100, "ignore_eos": True}
    capped, refused = [
        (await (await rig.client.submit(Job(request=ApiRequest("/v1/completions", body)))).results(120))[0]
        for rig in (moe, dense)
    ]
    assert capped.response.json()["usage"]["completion_tokens"] == 6
    assert (refused.status, refused.response.status, refused.error.code) == ("failed", 400, "invalid_request")


async def test_tokenize_and_a_model_that_names_an_adapter(dense, tmp_path):
    async def ask(path, **body):
        return (await (await dense.client.submit(Job(request=ApiRequest(path, body)))).results(120))[0]

    tokens = (await ask("/tokenize", prompt="héllo")).response.json()["tokens"]
    assert tokens == make_tokenizer().encode("héllo")
    assert (await ask("/detokenize", tokens=tokens)).response.json()["prompt"] == "héllo"
    version = (await dense.client.status()).version
    model = adapted(dense.models[version], 1)
    await dense.client.publish_model(model, tmp_path, adapter="tenant", version=3)
    result = await ask("/v1/completions", model="tenant", prompt=["hello", "bye"], max_tokens=8)
    assert (result.adapter, result.adapter_version, result.response.json()["model"]) == ("tenant", 3, "tenant")
    assert result.rollouts.pop().prompt_ids.tolist() == make_tokenizer().encode("bye")
    assert_matches(result, {version: model})
    await dense.client.unload_adapter("tenant")
    assert (await ask("/v1/completions", model="tenant", prompt="hello")).error.code == "not_found"


async def test_an_adapter_that_only_a_resolver_plugin_knows_is_not_found(dense):
    """The rig's worker has vLLM's `lora_filesystem_resolver`, with the rig's folder."""
    tuned = adapted(await dense.serve(), 1)
    tuned.peft_config["default"].base_model_name_or_path = str(dense.first_folder)
    tuned.save_pretrained(dense.fleet.folder / "unknown")
    body = {"model": "unknown", "prompt": "hello", "max_tokens": 2}
    (result,) = await (await dense.client.submit(Job(request=ApiRequest("/v1/completions", body)))).results(120)
    assert (result.response.status, result.rollouts) == (404, [])


async def test_the_parsers_are_among_what_workers_must_share(dense, moe):
    (reasoner,), (caller,) = [(await rig.client.status()).workers for rig in (dense, moe)]
    flags = ("--reasoning-parser", "--tool-call-parser", "--enable-auto-tool-choice")
    assert [reasoner.traits[flag] for flag in flags] == ["deepseek_r1", "null", "null"]
    assert [caller.traits[flag] for flag in flags] == ["null", "hermes", "true"]
    assert json.loads(caller.traits["the other flags"]) == {"return_tokens_as_token_ids": True}


async def test_native_rollouts_take_tools_templates_and_streams(dense, moe):
    template = "{{ greeting }}{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}{{ messages[0].content }}"
    fields = {"tools": [TOOL], "chat_template": template, "chat_template_kwargs": {"greeting": "Hi"}}
    job = Job(prompt=HELLO, sampling=Sampling(max_tokens=300, ignore_eos=True), **fields)
    *deltas, result = [item async for item in dense.client.stream(job, timeout=120)]
    assert result.prompt_ids.tolist() == make_tokenizer().encode("Hi[report]hello")
    assert len(deltas) > 1 and all(isinstance(delta, Delta) for delta in deltas)
    assert [token for delta in deltas for token in delta.token_ids] == result.rollouts[0].token_ids.tolist()
    assert_matches(result, dense.models)
    (untrusted,) = await (await moe.client.submit(job)).results(120)
    assert "--trust-request-chat-template" in untrusted.error.message


async def test_a_batch_file_gives_one_line_per_custom_id_across_a_kill(moe, tmp_path):
    def line(id, url="/v1/chat/completions", **body):
        body = {"model": "policy", "messages": HELLO, "max_tokens": 40, "ignore_eos": True} | body
        return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}) + "\n"

    bad = [
        line("route", "/v1/nothing"),
        line("embed", "/v1/embeddings"),
        line("value", temperature=-1),
        '{"custom_id": "body", "body": 1}\n',
    ]
    good = [line(f"good{index}", stream=index == 0) for index in range(100)]
    (tmp_path / "in.jsonl").write_text("".join([*good[:50], *bad, "not JSON\n", *good[50:]]))
    out = tmp_path / "out.jsonl"
    command = [BIN / "rollq", "run", tmp_path / "in.jsonl", "-o", out, "--redis", moe.fleet.url]
    command += ["--queue", moe.fleet.queue]
    killed = moe.fleet.run(command)
    await until(lambda: out.exists() and b"good" in out.read_bytes(), 120)
    killed.signal(signal.SIGKILL)
    assert 0 < len(out.read_text().splitlines()) < 104
    resumed = moe.fleet.run(command)
    assert await resumed.exit_status(200) == 1 and "line 55" in resumed.log
    rows = [json.loads(text) for text in out.read_text().splitlines()]
    by_id = {row["custom_id"]: row for row in rows}
    assert len(rows) == len(by_id) == 104
    codes = {id: by_id.pop(id)["error"]["code"] for id in ("route", "embed", "value", "body")}
    assert codes == dict.fromkeys(("route", "value", "body"), "invalid_request") | {"embed": "unsupported"}
    for row in by_id.values():
        assert (
            row["error"],
            row["response"]["status_code"],
            row["response"]["body"]["usage"]["completion_tokens"],
        ) == (None, 200, 40)
