import os
from unittest import mock

import datasets
import numpy as np
import peft
import pytest
import torch
import trl

from rollq import ControlError, SyncClient
from rollq.integrations.trl import RolloutFunc
from tests.support.models import EOS, TOLERANCE, adapted, make_model, make_tokenizer

STEPS = 4
TEMPERATURE = 0.8


@torch.no_grad()
def logprob_gap(model, weights, output):
    gaps = []
    for prompt, tokens, logprobs in zip(*output.values(), strict=True):
        logits = torch.func.functional_call(model, weights, torch.tensor([prompt + tokens])).logits
        logits = logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        gaps.append(np.abs(logits.log_softmax(-1)[range(len(tokens)), tokens].numpy() - logprobs).max())
    return max(gaps)


LORA = {"r": 8, "target_modules": ["q_proj", "v_proj"]}
# Each case has peft's options, the trainer's, and whether the workers can serve it as an adapter.
CASES = {
    "full": (None, {}, False),
    "lora": (LORA, {}, True),
    "dora": (LORA | {"use_dora": True}, {}, False),
    "modules_to_save": (LORA | {"modules_to_save": ["lm_head"]}, {}, False),
    "pissa": (LORA | {"init_lora_weights": "pissa"}, {}, False),
    "compiled": (None, {"torch_compile": True, "torch_compile_backend": "eager"}, False),
    "compiled lora": (LORA, {"torch_compile": True, "torch_compile_backend": "eager"}, True),
    "deltas": (None, {}, False),
    "deltas of dora": (LORA | {"use_dora": True}, {}, False),
    "inductor": (None, {"torch_compile": True}, False),
}
# These cover whole weights, an adapter and merged deltas. The rest wait for `make test-all`, to keep CI short.
# Torch's default backend, inductor, also needs a C++ compiler.
ALWAYS = ("full", "lora", "deltas of dora")
NAMES = [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.extra_models) for name in CASES]


@pytest.fixture(autouse=True)
def own_environment():
    """A trainer leaves its choice of backend there, for the next one to find."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("name", NAMES)
async def test_grpo_trainer_steps_and_the_worker_follows(dense, tmp_path, monkeypatch, name):
    lora, options, is_adapter = CASES[name]
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    start, folder = dense.next_checkpoint()
    await dense.client.update_weights(start, folder, rollback=True)
    chat = [[{"role": "user", "content": "x" * length}] for length in range(1, 9)]
    config = trl.GRPOConfig(
        output_dir=tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        temperature=TEMPERATURE,
        learning_rate=3e-3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **options,
    )
    versions, kinds, gaps, lagging_gaps, snapshots = [], [], [], [], []

    with SyncClient(dense.fleet.url, dense.fleet.queue) as client:
        rollout_func = RolloutFunc(client, tmp_path / "published", delta="deltas" in name, timeout=120)

        def observed(prompts, trainer):
            output = rollout_func(prompts, trainer)
            status = client.status()
            versions.append(status.adapters["trl"] if is_adapter else status.workers[0].version - start)
            kinds.append(status.publications[0].kind)
            assert hasattr(trainer.model_wrapped, "_orig_mod") == bool(options)
            model = getattr(trainer.model, "_orig_mod", trainer.model)
            snapshots.append({name: weight.detach().clone() for name, weight in model.named_parameters()})
            gaps.append(logprob_gap(model, snapshots[-1], output))
            lagging_gaps.extend(logprob_gap(model, weights, output) for weights in snapshots[-2:-1])
            return output

        try:
            model = make_model("dense", start)
            # TRL adds such a token itself where a base model's chat template ends a turn with it.
            model.generation_config.eos_token_id = [EOS, 7]
            trl.GRPOTrainer(
                model=model,
                processing_class=make_tokenizer(),
                args=config,
                train_dataset=datasets.Dataset.from_dict({"prompt": chat}),
                reward_funcs=lambda completion_ids, **_: [float(np.mean(ids)) for ids in completion_ids],
                peft_config=lora and peft.LoraConfig(**lora),
                rollout_func=observed,
            ).train()
        finally:
            if "trl" in client.status().adapters:
                client.unload_adapter("trl")
            client.update_weights(*dense.next_checkpoint(), rollback=True)

    print("gaps to the trainer:", gaps, "and to its weights of one step before:", lagging_gaps)
    assert versions == list(range(1, STEPS + 1))
    assert ("delta" in kinds) == ("deltas" in name)
    assert max(gaps) < TOLERANCE < min(lagging_gaps) / 10


async def test_merged_weights_do_not_replace_the_base_model_of_another_tenant(dense, tmp_path):
    base = await dense.serve()
    await dense.client.publish_model(adapted(base, 1), tmp_path, adapter="tenant")
    before, model = (await dense.client.status()).version, adapted(base, 2, use_dora=True)
    with SyncClient(dense.fleet.url, dense.fleet.queue) as client, pytest.raises(ControlError, match=r"DoRA.*'tenant'"):
        RolloutFunc(client, tmp_path)._publish_gathered(model, model.state_dict())
    await dense.client.unload_adapter("tenant")
    assert (await dense.client.status()).version == before


async def test_tokens_that_a_grammar_forces_are_masked_for_trl(dense, tmp_path):
    await dense.serve()
    settings = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    settings |= {"max_completion_length": 3, "generation_kwargs": None, "vllm_structured_outputs_regex": "ab[c-z]"}
    trainer = mock.Mock(args=mock.Mock(**settings), tools=[])
    trainer._tokenize_prompts.return_value, trainer.eos_token_ids = ([[1, 2]], None), [EOS]
    with SyncClient(dense.fleet.url, dense.fleet.queue) as client:
        func = RolloutFunc(client, tmp_path)
        func._adapter = None
        with mock.patch.multiple(func, _publish=mock.DEFAULT, _check_weights=mock.DEFAULT):
            assert func(["x"], trainer)["env_mask"] == [[0, 0, 1]]
