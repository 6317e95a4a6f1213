"""Inside verl's own agent-loop worker. Skipped where verl is not installed."""

import pickle

import numpy as np
import pytest
import torch
import transformers

from rollq import collate
from rollq.integrations.verl import ServerClient
from tests.support.models import EOS, make_tokenizer

verl = pytest.importorskip("verl")


@pytest.fixture
async def adapter(server, queue):
    made = ServerClient(server.url, queue, prompt_length=48, response_length=6, experts=True)
    adapter = pickle.loads(pickle.dumps(made))
    yield adapter
    await adapter.close()


async def test_verls_agent_loop_builds_the_batch_that_collate_does(client, fleet, adapter, checkpoint, tmp_path):
    import hydra
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    await fleet.start(sim_experts="3x2x300")
    await client.update_weights(5, checkpoint)
    # For Qwen models verl requires Qwen's own tokenizer.
    transformers.MistralConfig(architectures=["MistralForCausalLM"]).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    overrides = {
        "actor_rollout_ref.model.path": tmp_path / "model",
        "actor_rollout_ref.rollout.name": "vllm",
        "actor_rollout_ref.rollout.calculate_log_probs": True,
        "data.max_prompt_length": 48,
        "data.max_response_length": 6,
    }
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", [f"{name}={value}" for name, value in overrides.items()])
    prompts = np.empty(2, object)
    prompts[:] = [[{"role": "user", "content": text}] for text in ("a", "longer")]
    made = await AgentLoopWorker(config, adapter).generate_sequences(
        verl.DataProto(non_tensor_batch={"raw_prompt": prompts})
    )

    results = await client.attach(job.id for job in await client.jobs()).results(30)
    results.sort(key=lambda result: len(result.prompt_ids))
    ours, theirs = collate(results, pad_id=EOS, padding="split", widths=(48, 6), device="cpu"), made.batch
    for name in ("input_ids", "attention_mask", "position_ids"):
        assert torch.equal(theirs[name], getattr(ours, name)), name
    assert torch.equal(theirs["response_mask"].bool(), ours.loss_mask[:, -6:])
    assert torch.equal(theirs["rollout_log_probs"], ours.logprobs[:, -6:])
    assert torch.equal(theirs["routed_experts"], ours.experts * ours.experts_mask[..., None, None])
    assert made.non_tensor_batch["min_global_steps"].tolist() == [5, 5]
