"""The gateway in the place of vLLM's server, on one real worker: other projects' clients, and answers that go on."""

import asyncio
import base64
import io
import json
import subprocess
from pathlib import Path

import anthropic
import numpy as np
import pytest

from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request, trainers_gateway, url_of
from tests.support.models import EOS, TOLERANCE, adapted, assert_matches, forward, long_prompt, make_tokenizer
from tests.support.resuming import HELLO, across_a_handover, check_a_streamed_chat, events_of
from tests.support.tools import TOOLS, require
from tests.support.waiting import freeze_after_progress, until


@pytest.fixture(scope="module", autouse=True)
async def first_model(moe):
    """Seeded samples must end where they do whichever tests came before."""
    moe.models[version := moe.next_version()] = moe.models[0]
    await moe.client.update_weights(version, moe.first_folder, rollback=True)


@pytest.fixture(scope="module")
async def http(moe):
    async with trainers_gateway(moe.fleet) as client:
        yield client


async def model_of(rig):
    return rig.models[(await rig.client.status()).version]


def logprobs_of(model, prompt, output):
    logits = forward(model, [*prompt, *output])[0][len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[np.arange(len(output)), output].numpy()


@pytest.mark.parametrize("more", [{}, {"prompt_logprobs": 1}], ids=["as a job", "by vllm"])
async def test_the_token_route_has_logprobs_under_both_names_experts_and_versions(moe, http, more):
    sampling = {"n": 2, "max_tokens": 6, "logprobs": 2, "routed_experts_prompt_start": 290} | more
    response = await http.post(TOKENS, json=tokens_request(long_prompt(1), **sampling) | {"model": "alias"})
    answer, result = ok(response), await moe.client.result(response.headers["x-request-id"])
    assert (result.response is None) == (not more) == (answer["prompt_logprobs"] is None)
    for choice, rollout in zip(answer["choices"], result.rollouts, strict=True):
        entries = choice["logprobs"]["content"]
        expected = logprobs_of(await model_of(moe), long_prompt(1), choice["token_ids"])
        assert np.abs(expected - [entry["logprob"] for entry in entries]).max() < TOLERANCE
        assert [(one["token"], one["token_id"]) for one in entries] == [
            (f"token_id:{id}", id) for id in choice["token_ids"]
        ]
        experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert len(experts) == 9 + len(entries) and np.array_equal(experts, rollout.experts[-len(experts) :])
        assert choice["weight_versions"] == [
            {"version": str(rollout.versions[0].version), "start": 0, "end": len(entries)}
        ]


async def test_a_wrong_token_request_gets_vllms_own_error(http):
    for body, words in ((tokens_request([1] * 5000), "maximum"), (tokens_request([9999]), "out of vocabulary")):
        error = (await http.post(TOKENS, json=body)).json()["error"]
        assert error["code"] == 400 and words in error["message"]


async def test_the_information_routes_and_the_tokenizer_answer_through_a_pause(http):
    ok(await http.post("/pause"))
    assert ok(await http.get("/version"))["version"].startswith("0.30")
    config = ok(await http.get("/server_info", params={"config_format": "json"}))["vllm_config"]
    assert (config["model_config"]["max_model_len"], config["lora_config"]) == (4096, None)
    for form in ("json", "text"):
        assert "hf_unused" not in (await http.get("/server_info", params={"config_format": form})).text
    assert config["model_config"]["hf_token"] == "***"
    assert [(card["id"], card["max_model_len"]) for card in ok(await http.get("/v1/models"))["data"]] == [
        ("policy", 4096),
        ("alias", 4096),
    ]
    assert "requestBody" in ok(await http.get("/openapi.json"))["paths"][TOKENS]["post"]
    tokens = ok(await http.post("/tokenize", json={"prompt": "héllo"}))["tokens"]
    assert tokens == make_tokenizer().encode("héllo")
    rendered = ok(
        await http.post("/v1/chat/completions/render", json={"model": "policy", "messages": HELLO, "max_tokens": 3})
    )
    ok(await http.post("/resume"))
    assert ok(await http.post(TOKENS, json=rendered))["usage"]["prompt_tokens"] == len(rendered["token_ids"])


async def test_wide_integers_request_ids_and_background_are_as_in_vllm(moe, http):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 10**20}}}
    body = {
        "messages": HELLO,
        "max_tokens": 8,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    }
    first, second = [ok(await http.post("/v1/chat/completions", json=body | {"request_id": "twice"})) for _ in range(2)]
    assert first["id"] == second["id"] == "chatcmpl-twice" and first["choices"] != second["choices"]
    assert (await moe.client.result("twice")).response.json() == first
    assert (await http.post("/v1/responses", json={"input": "hi", "background": True})).status_code == 400


async def test_a_streamed_chat_goes_on_after_a_handover(moe, http):
    await check_a_streamed_chat(moe, http, 400)


@pytest.mark.parametrize("stream", [False, True])
async def test_samples_that_had_ended_are_kept_and_the_others_go_on(moe, http, stream):
    """Of 2 prompts times 4 samples, some meet their stop string early and some late."""
    letters = make_tokenizer().encode("abcdefghijkl")
    body = {"prompt": ["one", "and two"], "n": 4, "max_tokens": 900, "stop": ["ab"], "allowed_token_ids": letters}
    body |= {"stream": stream, "temperature": 2, "seed": 3, "return_token_ids": True}
    asking = asyncio.create_task(http.post("/v1/completions", json=body, headers={"x-request-id": f"some-{stream}"}))
    attempts = 0
    while not asking.done():
        seen = await until(lambda: moe.client.jobs([f"some-{stream}"]))
        if seen[0].tokens > 300 * (attempts + 1) and attempts < 2:
            await moe.client.pause("handback")
            await moe.client.resume()
            attempts += 1
    result, text = await moe.client.result(f"some-{stream}"), (await asking).text
    assert result.status == "done", result.error
    choices = [choice for one in (events_of(text) if stream else [json.loads(text)]) for choice in one["choices"]]
    assert {bool(rollout.continued) for rollout in result.rollouts} == {False, True}
    for index, rollout in enumerate(result.rollouts):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["text"] for choice in own) == rollout.text and "ab" not in rollout.text
        assert [token for choice in own for token in choice["token_ids"]] == rollout.token_ids.tolist()
        assert [choice["finish_reason"] for choice in own if choice["finish_reason"]] == [rollout.finish_reason]
        prompt = result.prompt_ids if index < 4 else rollout.prompt_ids
        logits = forward(await model_of(moe), [*prompt, *rollout.token_ids])[0][len(prompt) - 1 : -1, letters] / 2
        expected = logits.log_softmax(-1)[np.arange(len(logits)), [letters.index(id) for id in rollout.token_ids]]
        assert np.abs(expected.numpy() - rollout.logprobs).max() < TOLERANCE and rollout.restarted == 0
        assert len(rollout.experts) == len(prompt) + rollout.token_count - 1


async def test_a_request_that_cannot_be_continued_starts_again_or_says_so(moe, http):
    body = {"prompt": "x", "max_tokens": 400, "ignore_eos": True, "presence_penalty": 0.5}
    asking = asyncio.create_task(http.post("/v1/completions", json=body, headers={"x-request-id": "penalised"}))
    await until(lambda: moe.client.jobs(["penalised"], state="running"))
    await moe.client.pause("handback")
    await moe.client.resume()
    assert ok(await asking)["usage"]["completion_tokens"] == 400
    assert (await moe.client.result("penalised")).rollouts[0].continued == 0
    text, result = await across_a_handover(moe, http, "/v1/completions", "broken", stream=True, **body)
    assert events_of(text)[-1]["error"]["code"] == result.error.code == "stream_broken"


@pytest.mark.parametrize(("stream", "penalty"), [(False, 0), (True, 0), (True, 0.5)])
async def test_the_retry_of_a_chat_whose_client_had_left_goes_on_if_it_can(moe, http, stream, penalty):
    body = {"messages": HELLO, "max_tokens": 300, "ignore_eos": True, "stream": stream, "presence_penalty": penalty}
    id = f"retried-{stream}-{penalty}"
    request = {"json": body | {"return_token_ids": True}, "headers": {"x-request-id": id}}
    first = asyncio.create_task(http.post("/v1/chat/completions", **request))
    await until(lambda: moe.client.jobs([id]))
    await freeze_after_progress(moe.client, [id])
    first.cancel()
    await until(lambda: moe.client.jobs([id], state="cancelled"))
    await moe.client.resume()
    answer, result = ok(await http.post("/v1/chat/completions", **request)), await moe.client.result(id)
    choices = [choice for one in (events_of(answer) if stream else [answer]) for choice in one["choices"]]
    (rollout,) = result.rollouts
    assert [token for choice in choices for token in choice.get("token_ids") or ()] == rollout.token_ids.tolist()
    assert (result.run, rollout.continued, rollout.token_count) == (2, 0 if penalty else 1, 300)
    if not penalty:
        assert_matches(result, moe.models)


async def test_anthropics_sdk(moe):
    async with http_gateway(moe.fleet, "--api-key", "secret") as http:
        sdk = anthropic.AsyncAnthropic(base_url=url_of(http), api_key="secret", max_retries=0)
        request, greedy = {"model": "policy", "messages": HELLO}, {"max_tokens": 12, "extra_body": {"temperature": 0}}
        message = await sdk.messages.create(**greedy, extra_headers={"x-request-id": "claude"}, **request)
        result = await moe.client.result("claude")
        assert_matches(result, moe.models)
        assert message.content[0].text == result.rollouts[0].text
        assert (await sdk.messages.count_tokens(**request)).input_tokens == len(result.prompt_ids)
        async with sdk.messages.stream(**greedy, extra_headers={"x-request-id": "streamed"}, **request) as events:
            assert await events.get_final_text() == (await moe.client.result("streamed")).rollouts[0].text
        with pytest.raises(anthropic.AuthenticationError):
            await sdk.with_options(api_key="wrong").messages.create(max_tokens=1, **request)
        with pytest.raises(anthropic.NotFoundError):
            await sdk.messages.create(max_tokens=1, **request | {"model": "other"})


async def test_trls_vllm_client(moe, http):
    from trl.generation.vllm_client import VLLMClient

    model, prompts = await model_of(moe), [long_prompt(seed, 20).tolist() for seed in (1, 2)]

    def use():
        client = VLLMClient(base_url=url_of(http))
        assert (client.model, client.get_world_size()) == ("policy", 1)
        assert client.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"
        client.reset_prefix_cache()
        by_completions, by_tokens = client.generate(prompts, n=2), client.generate(prompts, [None, None], n=2)
        for made in (by_completions, by_tokens, client.chat([HELLO, HELLO], n=2)):
            assert len(made["completion_ids"]) == 4
            for index, (ids, scores) in enumerate(zip(made["completion_ids"], made["logprobs"], strict=True)):
                expected = logprobs_of(model, made["prompt_ids"][index // 2], ids)
                assert np.abs(expected - np.ravel(scores)).max() < TOLERANCE
        scored = client.get_sequence_logprobs(prompts, [5, 5], top_logprobs=2)["actual_logprobs"]
        assert np.abs(logprobs_of(model, prompts[0][:5], prompts[0][5:]) - np.ravel(scored[0])).max() < TOLERANCE

    await asyncio.to_thread(use)


async def run_client(name, *arguments):
    python = require(TOOLS / "clients" / "bin" / "python")
    command = [python, Path(__file__).with_name("other_clients.py"), name, *arguments]
    done = await asyncio.to_thread(subprocess.run, list(map(str, command)), capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def check_turn(model, turn, start=0):
    assert np.abs(logprobs_of(model, turn["prompt"], turn["tokens"]) - turn["logprobs"]).max() < TOLERANCE
    if routers := forward(model, turn["prompt"] + turn["tokens"])[1]:
        chosen = np.stack([router[start:-1].topk(2).indices.numpy() for router in routers], 1)
        assert np.array_equal(np.sort(chosen), np.sort(np.array(turn["experts"])[:, [0, 2]]))


@pytest.mark.extra_models
async def test_verifiers_token_client(moe, http):
    turn = await run_client("verifiers", url_of(http), moe.first_folder)
    check_turn(await model_of(moe), turn)
    assert turn["prompt"] == make_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]


@pytest.mark.extra_models
async def test_skyrls_remote_inference_client(moe, dense, http, tmp_path):
    seen = await run_client("skyrl", url_of(http))
    check_turn(await model_of(moe), seen["with experts"], start=2)
    assert seen["with experts"]["text"] == make_tokenizer().decode(seen["with experts"]["tokens"])
    assert seen["sleeping"] == [True, True, False] and seen["world size"] == [1, 1]
    assert seen["support"]["lengths"] == [5] * 8 and seen["chat"] == seen["completion"] == 3
    for token, row in zip(seen["support"]["tokens"], np.reshape(seen["support"]["ids"], (8, 5)), strict=True):
        assert token in row and row.max() < EOS + 64
    assert np.allclose(np.exp(np.reshape(seen["support"]["logprobs"], (8, 5))).sum(1), 1, atol=1e-4)

    (model := adapted(await dense.serve(), 5)).save_pretrained(tmp_path)
    async with trainers_gateway(dense.fleet) as other:
        check_turn(model, await run_client("skyrl_with_lora", url_of(other), tmp_path))
        await until(lambda: _has_no_adapter(dense))


async def _has_no_adapter(rig):
    return "skyrl-lora" not in (await rig.client.status()).adapters
