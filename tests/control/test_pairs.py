"""Publishing (name, tensor) pairs, and a first version 0, on a real Redis and the simulated engine."""

import json
import math

import pytest
import torch
import transformers

from rollq import ControlError, Sampling
from rollq_schemas.control import staleness
from tests.support.models import make_model
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge


@pytest.fixture
def model():
    return make_model("dense", 0)


def through_one_buffer(model):
    """As a gather may, this reuses its memory for each tensor."""
    buffer = torch.empty(max(tensor.numel() for tensor in model.parameters()))
    for name, tensor in model.named_parameters():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())


async def test_pairs_go_as_deltas_and_reach_a_late_worker(client, fleet, model, tmp_path):
    first = await fleet.start(Reading)
    options = {"config": model.config, "delta": True, "dtype": "bfloat16"}
    for step in range(3):
        await client.publish_model(through_one_buffer(nudge(model, step)), tmp_path / "run", version=step, **options)
    assert [entry.kind for entry in (await client.status()).publications] == ["delta", "delta", "checkpoint", "start"]
    late = await fleet.start(Reading)
    await client.wait_for_workers(2, timeout=30)
    for worker in (first, late):
        assert_same_bits(worker.host.engine.tensors, in_bfloat16(model))


@pytest.mark.parametrize("form", [through_one_buffer, torch.nn.Module.state_dict])
async def test_pairs_make_a_checkpoint_that_transformers_loads(client, fleet, model, tmp_path, form):
    await fleet.start()
    assert (
        await client.publish_model(form(model), tmp_path / "run", config=json.loads(model.config.to_json_string())) == 1
    )
    (folder,) = (tmp_path / "run").iterdir()
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())


@pytest.mark.parametrize("delta", [False, True])
async def test_pairs_that_are_no_model_are_refused_and_nothing_is_left(client, fleet, model, tmp_path, delta):
    await fleet.start()
    pairs, folder = list(model.named_parameters()), tmp_path / "run"
    lora = {"adapter": "a", "config": {"peft_type": "LORA"}, "delta": False}
    cases = [
        ("transformers config", pairs, {"config": None}),
        ("peft config", pairs, {"adapter": "a"}),
        ("brings its own config", model, {}),
        ("use update_weights", "a/folder", {}),
        ("such as named_parameters", model.parameters(), {}),
        ("such as named_parameters", {"model": dict(pairs), "step": 3}, {}),
        ("embed_tokens.weight is offloaded", [(pairs[0][0], pairs[0][1].to("meta"))], {}),
        ("get_peft_model_state_dict", [("a.lora_A.default.weight", pairs[0][1])], lora),
        ("comes twice", pairs + pairs[:1], {}),
        ("walked only once", iter([]), {}),
    ]
    for message, weights, options in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            await client.publish_model(weights, folder, **{"config": model.config, "delta": delta} | options)
    assert (await client.status()).version == 0 and not list(folder.glob("*"))


async def test_the_first_weights_may_be_version_0_and_undo_the_starting_models_tokens(client, fleet, checkpoint):
    await fleet.start()
    (before,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    await client.update_weights(0, checkpoint)
    (after,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    spans, wanted = (
        [result.rollouts[0].versions[0] for result in (before, after)],
        (await client._queue.control.read()).weights,
    )
    assert [staleness([(span.version, span.weights_id)], wanted) for span in spans] == [math.inf, 0]
    with pytest.raises(ControlError, match="not above the queue's 0"):
        await client.update_weights(0, checkpoint)
