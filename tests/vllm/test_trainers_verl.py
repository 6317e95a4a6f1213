"""What verl hands over and asks for, on real vLLM."""

import io

import numpy as np
import peft
import pytest
from PIL import Image

from rollq import Sampling
from rollq.integrations.verl import ServerClient
from tests.support.images import asking, file_of, picture
from tests.support.models import TOLERANCE, adapted, assert_matches, forward, long_prompt
from tests.support.verl import token_output  # noqa: F401

pytestmark = pytest.mark.usefixtures("token_output")


async def test_pairs_under_a_models_own_names_are_served_as_that_model(rig, tmp_path):
    for delta in (False, True):
        version, model = rig.next_model()
        pairs = model.named_parameters(remove_duplicate=False)
        await rig.client.publish_model(pairs, tmp_path, version=version, config=model.config, delta=delta)
        (result,) = await rig.client.generate([long_prompt(0, 30)], Sampling(max_tokens=4), timeout=120)
        assert_matches(result, {version: model})
    await rig.serve()


async def test_an_adapters_pairs_are_served_as_that_adapter(dense, tmp_path):
    lora = adapted(await dense.serve(), 3, lora_alpha=24)
    pairs, config = peft.get_peft_model_state_dict(lora).items(), lora.peft_config["default"]
    await dense.client.publish_model(pairs, tmp_path, adapter="pairs", config=config)
    (result,) = await dense.client.generate([long_prompt(0, 30)], Sampling(max_tokens=4), adapter="pairs", timeout=120)
    await dense.client.unload_adapter("pairs")
    assert_matches(result, {result.rollouts[0].versions[0].version: lora})


@pytest.mark.parametrize("k", [0, 32])
async def test_a_teachers_rows_are_for_the_token_after_each_position(dense, k):
    tokens = long_prompt(1, 20)
    expected = forward(await dense.serve(), tokens)[0].log_softmax(-1)[:-1]
    adapter = ServerClient(dense.fleet.url, dense.fleet.queue, prompt_length=20, response_length=1)
    params = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": k, "detokenize": False}
    fields = (await adapter.generate("a", prompt_ids=tokens.tolist(), sampling_params=params)).extra_fields
    await adapter.close()
    ids = expected.topk(k).indices.numpy() if k else tokens[1:, None]
    assert np.array_equal(fields["prompt_ids"][:-1], ids) and len(fields["prompt_logprobs"]) == 20
    assert np.abs(fields["prompt_logprobs"][:-1] - np.take_along_axis(expected.numpy(), ids, 1)).max() < TOLERANCE


async def test_a_prompt_of_token_ids_is_answered_with_its_images(vision):
    chats = [[asking("a", file_of(picture(seed)))] for seed in (0, 1)]
    results = await vision.client.generate(chats, Sampling(max_tokens=4, temperature=0), timeout=120)
    adapter = ServerClient(vision.fleet.url, vision.fleet.queue, prompt_length=200, response_length=4)
    for result in results:
        call = {"prompt_ids": result.prompt_ids.tolist(), "sampling_params": {"temperature": 0, "logprobs": True}}
        output = await adapter.generate("a", image_data=[Image.open(io.BytesIO(*result.images))], **call)
        assert np.abs(output.log_probs - result.rollouts[0].logprobs).max() < TOLERANCE
    await adapter.close()
    assert np.abs(results[0].rollouts[0].logprobs[0] - results[1].rollouts[0].logprobs[0]) > 10 * TOLERANCE
