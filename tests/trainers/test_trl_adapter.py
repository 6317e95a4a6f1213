"""TRL gets rollouts from its own current weights, or an error. The workers are simulated."""

import asyncio

import datasets
import pytest
import trl

from rollq import ControlError, InvalidJob, SyncClient
from rollq.integrations.trl import RolloutFunc
from tests.support.models import adapted, make_model, make_tokenizer


@pytest.fixture
async def blocking(fleet):
    await fleet.start()
    with SyncClient(fleet.url, fleet.queue) as client:
        yield client


@pytest.fixture
def make_trainer(tmp_path):
    options = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    return lambda model: trl.GRPOTrainer(
        model=model,
        processing_class=make_tokenizer(),
        args=trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a"]}),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
    )


async def sample(func, trainer):
    return await asyncio.to_thread(func, ["a", "a"], trainer)


@pytest.mark.parametrize(("their_model", "replaced"), [("lora", "adapter 'trl'"), ("full", "base weights")])
async def test_rollouts_from_another_trainers_weights_are_refused(
    blocking, make_trainer, tmp_path, their_model, replaced
):
    model = make_model("dense", 0)
    ours, theirs = make_trainer(adapted(model, 1)), make_trainer(adapted(model, 2) if their_model == "lora" else model)
    func = RolloutFunc(blocking, tmp_path / "ours")
    assert [len(ids) for ids in (await sample(func, ours))["completion_ids"]] == [4, 4]
    await sample(RolloutFunc(blocking, tmp_path / "theirs"), theirs)
    # Publishing our adapter again must not hide that the base weights under it have changed.
    ours.state.global_step += their_model == "full"
    with pytest.raises(ControlError, match=f"another client has replaced the {replaced}"):
        await sample(func, ours)


@pytest.mark.parametrize(
    "grammar", [{"vllm_structured_outputs_regex": "a"}, {"generation_kwargs": {"structured_outputs": {"regex": "a"}}}]
)
async def test_a_grammar_is_refused_where_tools_make_trl_drop_the_mask(blocking, make_trainer, tmp_path, grammar):
    trainer = make_trainer(make_model("dense", 0))
    trainer.tools = [print]
    vars(trainer.args).update(grammar)
    with pytest.raises(InvalidJob, match="with tools"):
        await sample(RolloutFunc(blocking, tmp_path), trainer)


async def test_weights_that_change_without_a_step_are_published(client, blocking, make_trainer, tmp_path):
    func, versions = RolloutFunc(blocking, tmp_path / "published"), []
    first, second = [make_trainer(make_model("dense", seed)) for seed in range(2)]
    # A trainer loads its best checkpoint as it leaves the training. Then a second trainer takes over the function.
    for trainer, is_in_train in ((first, True), (first, True), (first, False), (second, False)):
        trainer.is_in_train = is_in_train
        await sample(func, trainer)
        versions.append((await client.status()).version)
    assert versions == [1, 1, 2, 3]
