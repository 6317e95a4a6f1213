"""LoRA adapters on real vLLM, judged by peft."""

import copy
import json

import peft
import pytest
import torch
import transformers

from rollq import ApiRequest, ControlError, Job, Sampling
from tests.support.models import adapted, assert_matches, long_prompt
from tests.support.vllm_flags import environment_of
from tests.support.waiting import until_job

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


@pytest.mark.extra_models
@pytest.mark.parametrize("build", ["rebuild", "official"])
async def test_more_adapters_by_name_than_the_engine_has_room_for_come_and_go_amid_a_job(own_rig, tmp_path, build):
    rig, root = own_rig("dense", environment=environment_of(build)), tmp_path / "adapters"
    client, prompt, seeds = rig.client, PROMPT[:140], {f"step{seed}": seed for seed in range(12)}
    for name, seed in seeds.items():
        adapted(rig.models[0], seed).save_pretrained(root / name)
    worker = await rig.start_worker("--max-loras", "2", adapters=root)

    async def submit(names, tokens):
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        return await client.submit([Job(prompt=prompt, sampling=sampling, adapter=name) for name in names])

    async def check(batch, version=0):
        for result in await batch.results(400):
            assert_matches(result, {version: adapted(rig.models[version], seeds[result.adapter])})
        return result

    running = await submit(["step0", "step1"], 300 if build == "rebuild" else 40)
    await until_job(client, running.ids[1], lambda job: job.tokens > 0, 120)
    await check(await submit(seeds, 2))
    await check(running)

    await check(await submit(["step11"], 1))
    assert (await check(await submit(["step11"], 1))).rollouts[0].cached_tokens > 0
    seeds["step11"] = 99
    adapted(rig.models[0], 99).save_pretrained(root / "step11")
    assert (await check(await submit(["step11"], 1))).rollouts[0].cached_tokens == 0

    await client.update_weights(*rig.next_checkpoint())
    await client.sleep(2)
    await client.wake()
    await check(await submit(["step11", "step0"], 2), 1)
    # A request that no gateway has seen names its adapter only in its body.
    body = {"model": "step5", "prompt": "hello", "max_tokens": 2}
    assert (await check(await client.submit(Job(request=ApiRequest("/v1/completions", body))), 1)).adapter == "step5"
    assert "restarting" not in worker.log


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


async def assert_serves(rig, model, adapter=None):
    (result,) = await rig.client.generate([PROMPT], Sampling(max_tokens=12), adapter=adapter, timeout=120)
    assert_matches(result, {(await rig.client.status()).version: model})


def trained(model):
    """As if every trainable tensor had taken some steps."""
    torch.manual_seed(0)
    for tensor in (tensor for tensor in model.parameters() if tensor.requires_grad):
        tensor.data += 0.03 * torch.randn_like(tensor)
    return model.eval()


def tuned(base, config, **options):
    return trained(peft.get_peft_model(copy.deepcopy(base), config, **options))


def lora(**options):
    return peft.LoraConfig(**{"r": 8, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]} | options)


SERVED = {
    "alpha_pattern": lora(alpha_pattern={"v_proj": 64}),
    "rank_pattern": lora(rank_pattern={"v_proj": 4, r"layers\.1\.mlp\.up_proj": 16}),
    "rslora": lora(use_rslora=True, rank_pattern={"q_proj": 2}, lora_dropout=0.1),
    "one layer": lora(layers_to_transform=[1], init_lora_weights="gaussian"),
    "all-linear": lora(target_modules="all-linear", init_lora_weights="orthogonal"),
}


@pytest.mark.parametrize("name", SERVED)
async def test_an_adapter_has_the_logprobs_of_its_peft_model(dense, tmp_path, name):
    model = tuned(await dense.serve(), SERVED[name], adapter_name="policy")
    await dense.client.publish_model(model, tmp_path, adapter="tenant")
    await assert_serves(dense, model, "tenant")
    await dense.client.unload_adapter("tenant")


MERGED = {
    "DoRA": lora(use_dora=True),
    "init_lora_weights='pissa'": lora(init_lora_weights="pissa"),
    "init_lora_weights='olora'": lora(init_lora_weights="olora"),
    "modules_to_save": lora(modules_to_save=["lm_head", "norm"]),
    "target_parameters": lora(target_modules=[], target_parameters=["v_proj.weight"], alpha_pattern={"v_proj": 64}),
    "output head": lora(target_modules=["embed_tokens", "q_proj"]),
    "trainable_token_indices": lora(trainable_token_indices=[int(PROMPT[-1])]),
    "peft_type='IA3'": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "peft_type='VERA'": peft.VeraConfig(r=8, target_modules=["v_proj"]),
    "peft_type='LOHA'": peft.LoHaConfig(target_modules=["v_proj"]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("reason", MERGED)
async def test_what_is_no_plain_lora_is_refused_as_an_adapter_and_goes_merged(dense, tmp_path, reason):
    client, model = dense.client, tuned(await dense.serve(), MERGED[reason])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ControlError, match=f"{reason}.*without `adapter`"):
        await client.publish_model(model, tmp_path, adapter="tenant")
    await client.publish_model(model, tmp_path, version=dense.next_version())
    await assert_serves(dense, model)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    await client.send_weights(dense.next_version(), trained(model), host="127.0.0.1")
    await assert_serves(dense, model)
    # A head that was parted from its embedding is tied again.
    await assert_serves(dense, await dense.serve())


async def test_a_model_is_published_after_merge_adapter_and_with_several_adapters(dense, tmp_path):
    client, model = dense.client, tuned(await dense.serve(), lora())
    model.merge_adapter()
    await client.publish_model(model, tmp_path, adapter="tenant")
    await assert_serves(dense, model, "tenant")
    await client.unload_adapter("tenant")
    await client.send_weights(dense.next_version(), model, host="127.0.0.1")
    await assert_serves(dense, model)
    model.unmerge_adapter()
    model.add_adapter("second", lora(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(ValueError, match="2 active adapters"):
        await client.publish_model(model, tmp_path, adapter="tenant")
    await client.publish_model(model.eval(), tmp_path, version=dense.next_version())
    await assert_serves(dense, model)


async def test_an_adapter_that_transformers_itself_added_is_published_either_way(dense, tmp_path):
    model = copy.deepcopy(await dense.serve())
    model.add_adapter(lora(), "policy")
    await dense.client.publish_model(trained(model), tmp_path, adapter="tenant")
    await assert_serves(dense, model, "tenant")
    await dense.client.unload_adapter("tenant")
    await dense.client.publish_model(model, tmp_path, version=dense.next_version())
    await assert_serves(dense, model)


async def test_what_would_be_served_wrongly_either_way_is_refused(dense, tmp_path):
    client, base = dense.client, await dense.serve()
    adapted(base, 1).save_pretrained(tmp_path / "future")
    file = tmp_path / "future" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_something_new": True}))
    with pytest.raises(ControlError, match="use_something_new"):
        await client.load_adapter("tenant", 1, tmp_path / "future")
    model = adapted(base, 1)
    model.get_base_model().model.norm.weight.requires_grad = True
    with pytest.raises(ValueError, match=r"also trains .*norm\.weight"):
        await client.publish_model(model, tmp_path, adapter="tenant")
    model = adapted(base, 1)
    model.get_base_model().model.layers[0].self_attn.q_proj.set_scale("default", 0.25)
    with pytest.raises(ValueError, match="rescaled"):
        await client.publish_model(model, tmp_path, adapter="tenant")
    model = tuned(base, lora(init_lora_weights="pissa"))
    model.add_adapter("plain", lora())
    model.set_adapter("plain")
    with pytest.raises(ValueError, match="changed the base weights"):
        await client.publish_model(model, tmp_path, adapter="tenant")
    prefixed = tuned(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="virtual tokens"):
        await client.publish_model(prefixed, tmp_path)
    deeper = tuned(base, lora(layer_replication=[[0, 2], [1, 2]]))
    with pytest.raises(ControlError, match=r"layer_types|num_hidden_layers"):
        await client.send_weights(dense.next_version(), deeper, host="127.0.0.1")
    await assert_serves(dense, base)
