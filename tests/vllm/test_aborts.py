"""Answers that `/pause` cuts short, as vLLM's own serving code writes them, and AReaL's round of calls."""

import asyncio
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.gateway import TOKENS, ok, tokens_request, trainers_gateway
from tests.support.models import EOS, TOLERANCE, assert_matches, forward
from tests.support.resuming import HELLO, events_of
from tests.support.waiting import until_job

LONG = {"model": "policy", "max_tokens": 1500, "ignore_eos": True}
SHOWN = LONG | {"return_token_ids": True}
REQUESTS = {
    "completions": ("/v1/completions", SHOWN | {"prompt": ["one", "two"], "n": 2, "logprobs": 2}),
    "chat": ("/v1/chat/completions", SHOWN | {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2}),
    "tokens": (TOKENS, tokens_request(max_tokens=1500, ignore_eos=True, logprobs=0)),
    "tokens-by-vllm": (TOKENS, tokens_request(max_tokens=1500, ignore_eos=True, logprobs=1, prompt_logprobs=0)),
}
# This is what AReaL 1.0.4 sends, beside the prompt and `max_tokens`.
AREALS = {"top_p": 1.0, "top_k": 100000000, "temperature": 1.0, "stop_token_ids": [EOS], "ignore_eos": False}
AREALS |= {"skip_special_tokens": True, "return_tokens_as_token_ids": True, "logprobs": 0}
AREALS |= {"use_beam_search": False, "stream": False}


@pytest.fixture(scope="module", params=["moe", pytest.param("official_moe", marks=pytest.mark.extra_models)])
def rig(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
async def http(rig):
    await rig.serve()
    async with trainers_gateway(rig.fleet) as client:
        yield client
    await rig.client.update_weights(0, rig.first_folder, rollback=True)


async def ask(rig, http, id, path, body):
    asking = asyncio.create_task(http.post(path, json=body, headers={"x-request-id": id}))
    await until_job(rig.client, id, bool)
    return asking


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("state", ["running", "waiting", "requeued"])
async def test_each_answer_has_its_tokens_so_far(rig, http, state, stream):
    # A request that vLLM's code answers on the token route cannot go on from stored tokens.
    names = [name for name in REQUESTS if state != "requeued" or name != "tokens-by-vllm"]
    ids = {f"{name}-{state}-{stream}": REQUESTS[name] for name in names}
    logged = len(rig.worker.log)
    await rig.client.pause()
    asking = [await ask(rig, http, id, path, body | {"stream": stream}) for id, (path, body) in ids.items()]
    if state != "waiting":
        await rig.client.resume()
        for id in ids:
            await until_job(rig.client, id, lambda job: job.tokens > 4 or "by-vllm" in job.id, 120)
    if state == "requeued":
        await rig.client.pause("handback")
    ok(await http.post("/pause"))

    for id, response in zip(ids, await asyncio.gather(*asking), strict=True):
        answer, result = ok(response), await rig.client.result(id)
        assert (result.status, result.error.code) == ("expired", "aborted")
        choices = [choice for one in (events_of(answer) if stream else [answer]) for choice in one["choices"]]
        for index, rollout in enumerate(result.rollouts):
            own = [choice for choice in choices if choice["index"] == index]
            assert [token for choice in own for token in choice.get("token_ids") or ()] == rollout.token_ids.tolist()
            assert rollout.token_count == 0 if state == "waiting" else rollout.token_count or "by-vllm" in id
            reasons = [choice["finish_reason"] for choice in own if choice.get("finish_reason")]
            # The streams of vLLM 0.30 leave out the end of a sample that has no token, and any on its token route.
            may_lack_its_end = stream and (not rollout.token_count or "by-vllm" in id)
            assert reasons == ["abort"] or (may_lack_its_end and not reasons), id
            prompt = result.prompt_ids if rollout.prompt_ids is None else rollout.prompt_ids
            if state == "running" and rollout.token_count:
                assert_matches(replace(result, status="done", prompt_ids=prompt, rollouts=[rollout]), rig.models)
    ok(await http.post("/resume"))
    assert "Traceback" not in rig.worker.log[logged:]


@pytest.mark.parametrize("is_running", [False, True])
async def test_the_other_apis_say_that_an_answer_is_cut_or_ask_for_another_try(rig, http, is_running):
    requests = {
        "messages": ("/v1/messages", {"model": "policy", "messages": HELLO, "max_tokens": 1500}),
        "stream": ("/v1/messages", {"model": "policy", "messages": HELLO, "max_tokens": 1500, "stream": True}),
        "responses": ("/v1/responses", {"model": "policy", "input": "hi", "max_output_tokens": 1500}),
        "beams": ("/v1/completions", LONG | {"prompt": "hi", "n": 2, "use_beam_search": True}),
    }
    # Only a beam search can be told to go on for long enough.
    names = ["beams"] if is_running else [*requests]
    await (rig.client.resume if is_running else rig.client.pause)()
    asking = {name: await ask(rig, http, f"{name}-{is_running}", *requests[name]) for name in names}
    await until_job(rig.client, f"beams-{is_running}", lambda job: (job.state == "running") == is_running)
    ok(await http.post("/pause"))
    beams = await asking["beams"]
    assert (beams.status_code, beams.json()["error"]["code"]) == (503, "aborted")
    if not is_running:
        assert "end_turn" not in ok(await asking["stream"])
        assert ok(await asking["responses"])["status"] == "incomplete"
        assert ok(await asking["messages"]).get("stop_reason") is None
    ok(await http.post("/resume"))


async def test_a_cut_tool_call_does_not_pass_for_a_whole_one(rig, http):
    """The grammar forces a call whose text is far too long to end. vLLM would report `tool_calls` for a part of it."""
    schema = {"type": "object", "properties": {"a": {"type": "string", "minLength": 1000}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    body = {"messages": HELLO, "max_tokens": 1500, "tools": tools, "tool_choice": "required", "stream": True}
    asking = await ask(rig, http, "cut-tool", "/v1/chat/completions", body)
    await until_job(rig.client, "cut-tool", lambda job: job.tokens > 100, 120)
    ok(await http.post("/abort_requests"))
    choices = [choice for event in events_of(ok(await asking)) for choice in event["choices"]]
    assert any(choice["delta"].get("tool_calls") for choice in choices)
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["abort"]


async def test_areals_rollout_goes_on_under_the_weights_of_a_folder_that_it_deletes(rig, http):
    tokens, (version, folder) = [1, 2, 3], rig.next_checkpoint()
    body = AREALS | {"prompt": tokens, "max_tokens": 1500, "ignore_eos": True, "stop_token_ids": []}
    before = rig.models[(await rig.client.status()).version]
    asking = await ask(rig, http, "areal-cut", "/v1/completions", body)
    await until_job(rig.client, "areal-cut", lambda job: job.tokens > 4, 120)
    ok(await http.post("/areal_pause_generation", json={}))
    tokens += checked_tokens(await asking, "abort", before, tokens)

    asking = await ask(rig, http, "areal-rest", "/v1/completions", body | {"prompt": tokens, "max_tokens": 8})
    ok(await http.post("/areal_update_weights", json={"model_path": str(folder)}))
    shutil.rmtree(folder)
    ok(await http.post("/areal_continue_generation", json={}))
    checked_tokens(await asking, "length", rig.models[version], tokens)


def checked_tokens(response, reason, model, prompt):
    (choice,) = ok(response)["choices"]
    tokens = [int(name.split(":")[1]) for name in choice["logprobs"]["tokens"]]
    expected = forward(model, prompt + tokens)[0][len(prompt) - 1 : -1].log_softmax(-1)[np.arange(len(tokens)), tokens]
    assert choice["finish_reason"] == reason
    assert np.abs(expected.numpy() - choice["logprobs"]["token_logprobs"]).max() < TOLERANCE
    return tokens
