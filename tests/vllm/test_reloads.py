"""Both of vLLM's ways to reload, and checkpoints that vLLM reads in a way of its own. Each needs an engine."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from rollq import Sampling
from tests.support.families import TEXT
from tests.support.models import adapted, assert_matches, long_prompt, save_model
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.vllm import gloo_transfer
from tests.vllm.test_updates import assert_a_broken_transfer_leaves_the_old_version, assert_serves

pytestmark = pytest.mark.extra_models


@pytest.mark.parametrize(("build", "mode"), [("official", "auto"), ("official", "layerwise"), ("0.35.0", "auto")])
async def test_a_broken_transfer_or_a_parted_head_restarts_no_engine(own_rig, tmp_path, build, mode):
    """With these flags `auto` reloads directly on both releases."""
    rig = own_rig("dense", environment=environment_of(build) | {"VLLM_RELOAD_MODE": mode})
    rig.worker = await rig.start_worker(*gloo_transfer.FLAGS)
    await rig.serve()
    await assert_a_broken_transfer_leaves_the_old_version(rig)
    version = rig.next_version()
    rig.models[version] = adapted(rig.models[0], 1, target_modules=["lm_head"])
    await rig.client.publish_model(rig.models[version], tmp_path, version=version)
    await assert_serves(rig, version)
    await rig.client.update_weights(*rig.next_checkpoint())
    await assert_serves(rig, version + 1)
    assert "restarting" not in rig.worker.log


def make_mistral(seed):
    torch.manual_seed(seed)
    return transformers.MistralForCausalLM(transformers.MistralConfig(**TEXT, sliding_window=None)).eval()


def save_in_both_formats(model, folder):
    names = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "", "self_attn": "attention"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
    names |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"} | {f"{one}_proj": f"w{one}" for one in "qkvo"}
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(2, 2, 32, 128).transpose(1, 2).reshape(128, 128)
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    save_file(tensors, save_model(model, folder) / "consolidated.safetensors")
    params = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 192, "n_heads": 2, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-6, "vocab_size": 320, "rope_theta": 10_000.0, "max_position_embeddings": 1024}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


async def test_a_folder_in_mistrals_format_and_in_that_of_transformers_updates(client, fleet, tmp_path):
    models = {version: make_mistral(version) for version in range(4)}
    start = save_in_both_formats(models[0], tmp_path / "start")
    await fleet.spawn(client, *ENGINE_FLAGS, engine="vllm", model=start, environment=environment_of("official"))
    steps = (
        client.status,
        lambda: client.publish_model(models[1], tmp_path),
        lambda: client.update_weights(2, save_in_both_formats(models[2], tmp_path / "both")),
        lambda: client.send_weights(3, models[3], host="127.0.0.1"),
    )
    for version, step in enumerate(steps):
        await step()
        (result,) = await client.generate([long_prompt(0, 40)], Sampling(max_tokens=4), timeout=120)
        assert_matches(result, {version: models[version]})
