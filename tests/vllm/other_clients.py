"""The clients of SkyRL and verifiers, unmodified. This runs in their own environment, and prints what they got."""

import asyncio
import base64
import json
import sys

import numpy as np

HELLO = [{"role": "user", "content": "hello"}]
PROMPT = [5, 6, 7, 8]
# These are the settings that SkyRL's generator sends. Its min_tokens of 1 would change the first token's logprob.
SAMPLING = {"min_tokens": 0, "skip_special_tokens": True, "include_stop_str_in_output": True, "max_tokens": 8}
SAMPLING |= {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1, "stop": None}


async def verifiers(url, tokenizer):
    from verifiers.v1.clients.train import TrainClient
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.dialects import ChatDialect
    from verifiers.v1.types import SamplingConfig

    headers = {"X-Rollq-Experts": "packed"}
    client = TrainClient(TrainClientConfig(base_url=f"{url}/v1", headers=headers, renderer_model_name=tokenizer))
    body = {"model": "policy", "messages": HELLO}
    tokens = (await client.get_response(ChatDialect(), body, SamplingConfig(max_tokens=8), session_id="one")).tokens
    await client.close()
    packed = tokens.routed_experts
    assert packed["start"] == 0
    return {
        "prompt": tokens.prompt_ids,
        "tokens": tokens.completion_ids,
        "logprobs": tokens.completion_logprobs,
        "experts": np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"]).tolist(),
    }


def skyrl_client(url, **options):
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

    return RemoteInferenceClient(proxy_url=url, server_urls=[url], data_parallel_size=1, **options)


def turn_of(output):
    return {"prompt": PROMPT, "tokens": output["response_ids"][0], "logprobs": output["response_logprobs"][0]}


async def skyrl(url):
    sets = {"enable_return_sample_support_set": True, "enable_return_sample_support_logprobs": True}
    async with skyrl_client(url, model_name="policy", enable_return_routed_experts=True, **sets) as client:
        batch = {
            "prompt_token_ids": [PROMPT],
            "sampling_params": SAMPLING | {"ignore_eos": True, "skip_special_tokens": False},
        }
        batch |= {"session_ids": ["one"], "cache_salt": "v1"}
        await client.pause_generation()
        await client.reset_prefix_cache(reset_running_requests=True)
        await client.resume_generation()
        await client.sleep(level=1)
        sleeping = [await client.is_sleeping()]
        for tag in ("weights", "kv_cache"):
            await client.wake_up([tag])
            sleeping.append(await client.is_sleeping())
        output = await client.generate(batch | {"routed_experts_prompt_starts": [2]})
        narrow = batch | {"sampling_params": batch["sampling_params"] | {"top_k": 5}, "return_sample_support": True}
        supported = await client.generate(narrow)
        support = supported["rollout_sample_support"][0]
        short = {"model": "policy", "max_tokens": 3, "ignore_eos": True}
        chat = await client.chat_completion({"json": short | {"messages": HELLO, "session_id": "two"}})
        completion = await client.completion({"json": short | {"prompt": "hi"}})
        await client.finish_session("one")
        return {
            "with experts": turn_of(output)
            | {"experts": output["rollout_expert_indices"][0].tolist(), "text": output["responses"][0]},
            "support": {
                "tokens": supported["response_ids"][0],
                "lengths": support.row_lengths.tolist(),
                "ids": support.token_ids.tolist(),
                "logprobs": support.logprobs.tolist(),
            },
            "sleeping": sleeping,
            "world size": await client.get_world_size(),
            "chat": chat["usage"]["completion_tokens"],
            "completion": completion["usage"]["completion_tokens"],
        }


async def skyrl_with_lora(url, folder):
    import aiohttp

    async with aiohttp.ClientSession() as session, session.get(f"{url}/v1/models") as listed:
        base = (await listed.json())["data"][0]["id"]
    async with skyrl_client(url, model_name=base, uses_lora_weight_sync=True) as client:
        for _ in range(2):
            await client.load_lora_adapter("skyrl-lora", folder)
        output = await client.generate({"prompt_token_ids": [PROMPT], "sampling_params": SAMPLING}, "skyrl-lora")
        await client.unload_lora_adapter("skyrl-lora")
    return turn_of(output)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
