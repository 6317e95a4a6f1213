"""LoRA adapters on real vLLM, judged by peft."""

import copy

import pytest
import transformers

from rollq import ControlError, Job, Sampling
from tests.support.models import adapted, assert_matches, long_prompt

PROMPT = long_prompt(4)


async def check_tenants(rig, seeds, adapter_versions):
    """All tenants and the base model in one batch, on a prompt that each has cached before."""
    version = (await rig.client.status()).version
    names = [*seeds, None]
    batch = await rig.client.submit(
        [Job(prompt=PROMPT, sampling=Sampling(max_tokens=12), adapter=name) for name in names]
    )
    for name, result in zip(names, await batch.results(120), strict=True):
        assert (result.adapter, result.adapter_version) == (name, adapter_versions.get(name))
        base = rig.models[version]
        assert_matches(result, {version: adapted(base, seeds[name]) if name else base})


async def test_adapters_are_replaced_and_survive_an_update_and_a_sleep(dense, tmp_path):
    client, base = dense.client, dense.models[0]
    # Three tenants, and room in the engine for two.
    seeds, numbers = {"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 7, "c": 1}
    for name, seed in seeds.items():
        adapted(base, seed).save_pretrained(tmp_path / name)
        await client.load_adapter(name, numbers[name], tmp_path / name)
    await check_tenants(dense, seeds, numbers)

    seeds["a"], numbers["a"] = 4, 2
    adapted(base, 4).save_pretrained(tmp_path / "a")
    await client.load_adapter("a", 2, tmp_path / "a")
    # What becomes of a published folder no longer matters.
    adapted(base, 5).save_pretrained(tmp_path / "b")
    await check_tenants(dense, seeds, numbers)

    await client.update_weights(*dense.next_checkpoint())
    await check_tenants(dense, seeds, numbers)
    await client.sleep(2)
    await client.wake()
    await check_tenants(dense, seeds, numbers)

    for name in seeds:
        await client.unload_adapter(name)
    (result,) = await client.generate([PROMPT], adapter="a", timeout=120)
    assert result.error.code == "unknown_adapter"


async def test_an_adapter_that_does_not_fit_is_refused_by_name(dense, moe, tmp_path):
    narrow = copy.deepcopy(dense.models[0].config)
    narrow.intermediate_size = 64
    cases = {
        "max-lora-rank": adapted(dense.models[0], 1, r=64),
        "does not fit": adapted(transformers.AutoModelForCausalLM.from_config(narrow), 1),
        "output head": adapted(dense.models[0], 1, target_modules=["lm_head"]),
        "DoRA": adapted(dense.models[0], 1, use_dora=True),
    }
    for reason, model in cases.items():
        with pytest.raises(ControlError, match=reason):
            await dense.client.publish_model(model, tmp_path, adapter="bad")
    with pytest.raises(ControlError, match="--enable-lora"):
        await moe.client.publish_model(adapted(dense.models[0], 1), tmp_path, adapter="bad")
    assert (await dense.client.status()).adapters == {}
    await check_tenants(dense, {}, {})
    assert "restarting" not in dense.worker.log
