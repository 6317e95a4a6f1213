"""The proofs on the official vLLM, with its V2 model runner, judged by transformers."""

import asyncio
import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollq import Job, Sampling, collate, make_probe
from rollq_schemas.limits import NEWEST_VLLM
from tests.support.agents import converse, sdk, stream_of
from tests.support.audit import versions
from tests.support.gateway import TOKENS, gateway, http_gateway, ok, tokens_request
from tests.support.models import (
    TOLERANCE,
    adapted,
    assert_matches,
    assert_rows_match,
    forward,
    long_prompt,
    make_model,
    save_model,
)
from tests.support.resuming import assert_a_stop_string_cuts, check_a_streamed_chat
from tests.support.updates import assert_a_kept_cache_is_marked_and_reproducible
from tests.support.verification import assert_checks_pass
from tests.support.vllm_flags import environment_of
from tests.support.waiting import freeze_after_progress, until_status
from tests.vllm.test_api import HELLO, answers

PROMPT = long_prompt(1)
LONG = Sampling(max_tokens=120, ignore_eos=True)


async def test_a_trainer_gets_moe_rollouts_updates_the_weights_and_gets_more(official_moe, tmp_path):
    rig = official_moe
    await rig.client.update_weights(0, rig.first_folder, rollback=True)
    arguments = (rig.fleet.url, rig.fleet.queue, rig.first_folder, tmp_path)
    options = {"stdout": asyncio.subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    trainer = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.vllm.moe_trainer", *arguments, **options
    )
    assert (await trainer.communicate())[0].decode().splitlines() == [f"matched version {at}" for at in range(3)]
    assert trainer.returncode == 0
    (result,) = await rig.client.generate([PROMPT], Sampling(max_tokens=1), timeout=120)
    assert result.fingerprint.startswith(f"vllm-{NEWEST_VLLM}-") and "was checked with" not in rig.worker.log


@pytest.mark.parametrize("kind", ["moe", pytest.param("dense", marks=pytest.mark.extra_models)])
async def test_every_kind_of_update_and_requeue(request, official_moe, official_dense, kind, tmp_path):
    rig = request.getfixturevalue(f"official_{kind}")
    await rig.client.update_weights(0, rig.first_folder, rollback=True)
    model, is_moe = copy.deepcopy(rig.models[0]), kind == "moe"
    checks = {"experts": is_moe, "adapter": not is_moe, "requeues": True}
    await assert_checks_pass(rig.client, model, rig.first_folder, tmp_path, **checks)


async def test_the_requests_of_skyrls_tinker_server_get_the_adapter_that_they_name(official_dense):
    rig, prompt, name = official_dense, [5, 17, 99, 31], "model_4f2a91c0_ss0_seq1"
    base, folder = await rig.serve(), rig.fleet.folder / "adapters" / name
    # The server sends all of these each time. `logprobs` is no number, and a request is a session of its own.
    usual = {"prompt": prompt, "n": 1, "seed": 3, "max_tokens": 3, "temperature": 1.0, "top_p": 1.0, "top_k": -1}
    usual |= {"logprobs": True, "stream": False, "return_token_ids": True}

    async def post(**fields):
        headers = {"authorization": "Bearer EMPTY", "x-session-id": f"sampling_{os.urandom(4).hex()}:0"}
        return await http.post("/v1/completions", json=usual | fields, headers=headers)

    async def sample(judge, **fields):
        choices = ok(await post(**fields))["choices"]
        for choice in choices:
            ids, own = prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]
            expected = forward(tuned[judge], ids)[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
            assert own == pytest.approx(expected[len(prompt) - 1 :], abs=TOLERANCE)
            if "prompt_logprobs" in fields:
                scores = [choice["prompt_logprobs"][at][str(id)]["logprob"] for at, id in enumerate(prompt) if at]
                assert scores == pytest.approx(expected[: len(prompt) - 1], abs=TOLERANCE)
        return [(choice["token_ids"], choice["finish_reason"]) for choice in choices]

    tuned = {"base": base, "first": adapted(base, 1, r=32), "second": adapted(base, 2, r=32)}
    tuned["first"].save_pretrained(folder)
    async with http_gateway(rig.fleet) as http:
        group = await sample("first", model=name, n=2)
        assert group[0] != group[1] and await sample("first", model=name) == group[:1]
        stop = group[0][0][1]
        assert await sample("first", model=name, stop_token_ids=[stop]) == [(group[0][0][:2], "stop")]
        await sample("first", model=name, max_tokens=1, prompt_logprobs=0)
        await sample("base", model=str(rig.first_folder), max_tokens=1, prompt_logprobs=2)
        tuned["second"].save_pretrained(folder)
        await sample("second", model=name, max_tokens=1)
        adapted(base, 1, use_dora=True).save_pretrained(folder)
        refused, missing = await post(model=name), await post(model="model_4f2a91c0_ss0_seq2")
        assert (refused.status_code, missing.status_code) == (400, 404) and "DoRA" in refused.text


async def test_a_kept_cache_is_marked_and_reproducible(official_moe):
    await assert_a_kept_cache_is_marked_and_reproducible(official_moe, 120)


async def test_a_stop_string_ends_the_tokens_and_the_experts_though_the_next_step_is_under_way(official_moe):
    await official_moe.serve()
    await assert_a_stop_string_cuts(official_moe, PROMPT)


async def test_the_cache_is_reset_and_health_is_checked_while_experts_are_captured(official_moe):
    client = official_moe.client
    await official_moe.serve()
    batch = await client.submit(Job(prompt=PROMPT, sampling=LONG))
    await freeze_after_progress(client, batch.ids)
    await client.reset_prefix_cache()
    assert await client.health() == {official_moe.worker.id: None}
    await client.resume()
    await client.reset_prefix_cache()
    assert_matches((await batch.results(120))[0], official_moe.models)
    assert await client.health() == {official_moe.worker.id: None}
    await client.reset_prefix_cache()
    (result,) = await client.generate([PROMPT], Sampling(max_tokens=1), timeout=120)
    assert result.rollouts[0].cached_tokens == 0 and "restarting" not in official_moe.worker.log


async def test_the_api_routes_answer_and_leave_rollouts(official_moe, tmp_path):
    # Some random models never end a tool call, so this one must not depend on which tests came before.
    version = official_moe.next_version()
    model = official_moe.models[version] = make_model("moe", 2)
    await official_moe.client.update_weights(version, save_model(model, tmp_path), rollback=True)
    async with gateway(official_moe.fleet) as api:
        given = await answers(api)
        await api.chat.completions.create(
            model="policy", messages=HELLO, n=2, max_tokens=8, extra_headers={"X-Request-Id": "chat"}
        )
    assert given["stream"] == given["chat"][0] != "" and len(set(given["beams"])) > 1
    assert given["tool"][0] == "report" and given["schema"].keys() == {"ok"}
    assert_matches(await official_moe.client.result("chat"), official_moe.models)


async def test_a_streamed_chat_goes_on_after_a_handover(official_moe):
    async with http_gateway(official_moe.fleet) as http:
        await check_a_streamed_chat(official_moe, http, 32)
        config = ok(await http.get("/server_info?config_format=json"))["vllm_config"]
        assert config["lora_config"] is None and config["scheduler_config"]["async_scheduling"] is True
        body = tokens_request(logprobs=1, prompt_logprobs=0)
        entry = ok(await http.post(TOKENS, json=body))["choices"][0]["logprobs"]["content"][0]
        assert entry["token"] == f"token_id:{entry['token_id']}" and entry["rank"] >= 1


async def test_an_episode_is_one_row_through_both_apis(official_moe):
    model = await official_moe.serve()

    async def solve(episode, task):
        if task == "chat":
            return len(await converse(lambda messages: episode.chat(messages, temperature=0), "x" * 150))
        first = await sdk(episode.base_url).responses.create(model="any", input="x" * 150)
        await sdk(episode.base_url).responses.create(model="any", input="more", previous_response_id=first.id)
        return 1

    stream = stream_of(official_moe.client, ["chat", "responses"], solve, batch_size=2, group_size=1, timeout=300)
    (groups,) = [groups async for groups in stream]
    assert [[len(branch.turns) for branch in episode.branches] for (episode,) in groups] == [[3], [2]]
    assert_rows_match(model, collate(groups, pad_id=0))


async def test_a_rollout_goes_on_through_a_probe_a_handover_and_a_crash(official_moe):
    rig, client = official_moe, official_moe.client
    await rig.serve()
    before = (await client.status()).version
    batch = await client.submit(Job(prompt=PROMPT, sampling=LONG, n=2))
    await freeze_after_progress(client, batch.ids)
    await client.pause("handback")
    await freeze_after_progress(client, batch.ids)
    version, folder = rig.next_checkpoint()
    await client.update_weights(version, folder, mode="interrupt", probe=make_probe(rig.models[version]))
    await client.resume()
    (result,) = await batch.results(120)
    assert [(versions(rollout), rollout.continued) for rollout in result.rollouts] == [([before, version], 1)] * 2
    assert_matches(result, rig.models)

    batch = await client.submit(Job(prompt=PROMPT, sampling=LONG))
    await freeze_after_progress(client, batch.ids)
    rig.worker.engine_core().kill()
    await until_status(client, lambda status: status.workers[0].state == "restarting")
    await client.resume()
    (result,) = await batch.results(280)
    assert (versions(result.rollouts[0]), result.rollouts[0].continued) == ([version], 1)
    assert_matches(result, rig.models)


LATER_FLAGS = """
import pytest
from rollq_worker.engines.vllm import flags
from rollq_worker.engines.vllm.flags import engine_args, parse_flags
from rollq_worker.settings import Settings, StartupError

assert {*flags._REFUSED, *flags._RARE_FLAGS} <= vars(parse_flags(Settings())).keys()
for flag, value in (("--watermark-config", '{"key": 1}'), ("--aux-output-config.compact_layers", "true")):
    with pytest.raises(StartupError, match=f"without {flag}"):
        parse_flags(Settings(engine_args=(flag, value)))
args = engine_args(Settings(engine_args=("--speculative-config.method", "ngram")), ".")
print(args.gpu_memory_utilization, *args.sleep_preserve_parameter_names)
"""


@pytest.mark.extra_models
def test_flags_that_only_later_releases_have_get_safe_defaults_or_are_refused(tmp_path):
    options = {"env": os.environ | environment_of("official"), "cwd": tmp_path, "text": True}
    assert subprocess.check_output([sys.executable, "-c", LATER_FLAGS], **options).splitlines()[-1] == "0.92 draft.*"
