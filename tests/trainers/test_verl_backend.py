"""rollq's side of verl's calls, on the simulated engine. This needs neither verl nor Ray."""

import asyncio
import tomllib
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
from msgspec.structs import replace

from rollq import ControlError, InvalidJob, RollqError
from rollq.integrations.verl import ServerClient
from rollq.integrations.verl.server import Publisher, Run, Server
from rollq.integrations.verl.settings import check_fleet, of_policy, of_teacher
from rollq_schemas.engine_config import EngineConfig
from tests.support.models import adapted, make_model, save_model
from tests.support.training import Reading, assert_same_bits, nudge
from tests.support.verl import Handle, token_output, verl_config  # noqa: F401
from tests.support.waiting import freeze_after_progress, until, until_status

pytestmark = pytest.mark.usefixtures("token_output")


class Trainer:
    def __init__(self, fleet, id, settings):
        self.model, self.path = make_model("dense", 0), fleet.folder / "model"
        config = verl_config({"trainer.default_local_dir": str(fleet.folder)} | settings)
        config.actor_rollout_ref.rollout.engine_kwargs["rollq"] = {"queue": fleet.queue}
        self.endings = []
        self.server = Server(Run(fleet.url, of_policy(config), f"{id:012x}"), self.endings.append)
        self.rank = Publisher(SimpleNamespace(hf_config=self.model.config, path=self.path), is_first_rank=True)

    async def publish(self, step, weights=None, peft_config=None):
        weights = nudge(self.model, step).named_parameters() if weights is None else weights
        await self.rank.publish(Handle(self.server), weights, step, peft_config)

    async def generate(self, **sampling):
        return await self.server.generate("id", prompt_ids=[1, 2], sampling_params=sampling, image_data=None)

    async def steps(self, **sampling):
        fields = (await self.generate(**sampling)).extra_fields
        return fields["min_global_steps"], fields["global_steps"], fields["max_global_steps"]


@pytest.fixture
async def new_run(fleet):
    runs = []
    yield lambda settings=None: runs.append(Trainer(fleet, len(runs), settings or {})) or runs[-1]
    for run in runs:
        await run.server.close()
        if run.rank._client:
            await run.rank._client.close()


def test_the_entry_point_names_the_plugin():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert find_spec(project["entry-points"]["verl.plugins"]["rollq"])


async def test_versions_are_verls_steps_and_a_restart_goes_back(client, fleet, new_run):
    worker, run = await fleet.start(Reading), new_run()
    await run.server.check_fleet()
    # verl's separate_async mode hands over some steps twice.
    for step in (0, 0, 1, 2):
        await run.publish(step)
        assert await run.steps() == (step, step, step)
        assert_same_bits(worker.host.engine.tensors, dict(run.model.named_parameters()))
    assert (await client.status()).publications[0].kind == "delta"

    restarted = new_run()
    await restarted.publish(1)
    assert await restarted.steps() == (1, 1, 1)
    for call in (run.generate, lambda: run.publish(3)):
        with pytest.raises(RollqError, match=r"another client has published.*a queue of its own"):
            await call()
    assert ((await client.status()).version, len(run.endings), restarted.endings) == (1, 2, [])


async def test_a_rollout_goes_on_through_an_update_and_counts_as_its_oldest_step(client, fleet, new_run):
    await fleet.start(sim_step_ms=5, checkpoint_interval=0.02)
    await (run := new_run()).publish(0)
    running = asyncio.create_task(run.steps(max_tokens=400, ignore_eos=True))
    await freeze_after_progress(client, [job.id for job in await until(client.jobs)])
    await run.publish(1)
    await client.resume()
    assert await running == (0, 0, 1)


async def test_an_update_outwaits_a_dead_fleet_and_does_not_wait_for_a_slow_worker(client, fleet, new_run, caplog):
    publishing = asyncio.create_task((run := new_run()).publish(0))
    await until(lambda: "waiting for version 0: no live worker" in caplog.text)
    await fleet.start()
    await publishing
    slow = await fleet.start()
    async with slow.host._executor.stepping:
        await run.publish(1)
        assert {await run.steps() for _ in range(8)} == {(1, 1, 1)}
        assert slow.status().version != 1


async def test_weights_that_no_worker_can_load_end_the_run(fleet, new_run):
    class Blind(Reading):
        def check_weights(self, folder):
            raise FileNotFoundError(folder)

    await fleet.start(Blind)
    with pytest.raises(ControlError, match=r"version 0.*FileNotFound.*engine_kwargs\.rollq\.folder"):
        await new_run().publish(0)


async def test_a_kind_of_row_that_can_never_run_ends_the_run_and_one_bad_row_does_not(fleet, new_run):
    await fleet.start()
    run = new_run({"rollout.enable_rollout_routing_replay": True})
    with pytest.raises(RollqError, match="vocabulary"):
        await run.server.generate("id", prompt_ids=[10**6], sampling_params={})
    assert run.endings == []
    for call, cause in (({"video_data": [object()]}, "video"), ({}, "needs experts")):
        with pytest.raises(RollqError, match=cause):
            await run.server.generate("id", prompt_ids=[1], sampling_params={}, **call)
        assert cause in run.endings.pop()


async def test_a_teacher_does_not_score_once_its_weights_have_changed(fleet, new_run):
    worker = await fleet.start()
    inference = verl_config({"rollout.engine_kwargs.rollq": {"queue": fleet.queue}}).actor_rollout_ref.rollout
    teacher = Server(Run(fleet.url, of_teacher(inference, "default", worker.status().model_names[0]), "0"), print)
    call = {"prompt_ids": [1, 2], "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}}
    await teacher.check_fleet()
    assert (await teacher.generate("id", **call)).extra_fields["prompt_ids"].tolist() == [[2], [0]]
    await new_run().publish(0)
    with pytest.raises(RollqError, match="give the teacher a queue of its own"):
        await teacher.generate("id", **call)
    await teacher.close()


@pytest.mark.parametrize("sends_its_base", [True, False])
async def test_lora_runs_on_the_trainers_base_whatever_the_queue_held(client, fleet, new_run, sends_its_base):
    worker = await fleet.start(Reading)
    await new_run().publish(7)
    run = new_run({"model.lora_rank": 8})
    save_model(run.model, run.path)
    base, lora = dict(run.model.named_parameters()), adapted(run.model, 0)
    if sends_its_base:
        await run.publish(0, [(name.replace("_proj.", "_proj.base_layer."), t) for name, t in base.items()])
    for step in (0, 1):
        await run.publish(step, peft.get_peft_model_state_dict(lora).items(), lora.peft_config["default"].to_dict())
        assert await run.steps() == (step, step, step)
    assert_same_bits(worker.host.engine.tensors, base)
    await until_status(client, lambda status: (status.version, status.adapters) == (0, {"verl": 1}))


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("actor_rollout_ref.hybrid_engine", False),
        ("rollout.full_determinism", True),
        ("rollout.engine_kwargs.vllm", {"enable_prefix_caching": False}),
        ("rollout.engine_kwargs.rollq", {"queu": "a"}),
        ("rollout.qat.enable", True),
        ("rollout.mtp.enable_rollout", True),
        ("rollout.prometheus.enable", True),
        ("rollout.over_sample_rate", 0.1),
    ],
)
def test_a_setting_that_no_fleet_could_honour_is_refused_by_name(setting, value):
    of_policy(verl_config())
    with pytest.raises(RollqError, match=setting.removeprefix("rollout.")):
        of_policy(verl_config({setting: value}))


async def test_settings_are_checked_against_the_fleet(client, fleet):
    await fleet.start()
    seen = await client._queue.control.snapshot()
    seen.control.model = replace(seen.control.model, logprobs_mode="processed_logprobs")
    worker = SimpleNamespace(engine_config=EngineConfig(context=12, dtype="bfloat16"), model_names=["/a/large"])
    worker.has_lora, worker.no_experts = False, "the model has no experts"
    # FSDP does not read Megatron's settings for LoRA.
    for settings in ({"model.lora.rank": 8}, {"rollout.response_length": 5, "rollout.max_model_len": 12}):
        check_fleet(of_policy(verl_config(settings)), seen, worker)
    check_fleet(of_policy(verl_config({"model.lora_rank": 8, "model.lora.merge": True})), seen, worker)
    refused = {
        "13 tokens": {"rollout.response_length": 5},
        "dtype=float16": {"rollout.dtype": "float16"},
        "quantization=fp8": {"rollout.quantization": "fp8"},
        "logprobs_mode=raw_logprobs": {"rollout.logprobs_mode": None},
        "the model has no experts": {"rollout.enable_rollout_routing_replay": True},
        "--enable-lora": {"model.lora.rank": 8, "actor_rollout_ref.actor.strategy": "megatron"},
    }
    for message, settings in refused.items():
        with pytest.raises(RollqError, match=message):
            check_fleet(of_policy(verl_config(settings)), seen, worker)

    inference = verl_config().actor_rollout_ref.rollout
    assert [of_teacher(inference, key, "").queue for key in ("default", "math")] == ["teacher", "teacher-math"]
    check_fleet(of_teacher(inference, "default", "/a/large/"), seen, worker)
    with pytest.raises(RollqError, match="the teacher /b/large"):
        check_fleet(of_teacher(inference, "default", "/b/large"), seen, worker)


async def test_turns_share_a_session_and_verls_limits(client, fleet):
    await fleet.start()
    config = SimpleNamespace(prompt_length=48, response_length=6, ignore_eos=True, max_model_len=60)
    adapter = ServerClient(fleet.url, fleet.queue, config=config)
    calls = [(44, {"logprobs": True}), (52, {}), (44, {"max_new_tokens": 3}), (50, {"max_tokens": 99})]
    made = [await adapter.generate("chat", prompt_ids=[1] * n, sampling_params=params) for n, params in calls]
    assert [len(output.token_ids) for output in made] == [6, 2, 3, 10]
    assert (len(made[0].log_probs), made[1].log_probs) == (6, None)
    (session,) = {job.session for job in await client.jobs()}
    assert session is not None
    with pytest.raises(InvalidJob, match="not video_data"):
        await adapter.generate("chat", prompt_ids=[1], sampling_params={}, video_data=[object()])
    await adapter.close()


async def test_ignore_eos_and_full_determinism_are_honoured(client, fleet, caplog):
    await fleet.start()
    config = SimpleNamespace(prompt_length=8, response_length=16, ignore_eos=True, full_determinism=True, seed=3)
    adapter = ServerClient(fleet.url, fleet.queue, config=config)
    first, again, other = [
        (await adapter.generate(id, prompt_ids=[1], sampling_params={})).token_ids for id in ("det-0", "det-0", "det-1")
    ]
    await adapter.close()
    assert first == again != other and len(first) == 16
    assert all('"ignore_eos":true' in job.settings for job in await client.jobs())
    assert "not applied" not in caplog.text
    ServerClient(prompt_length=8, response_length=16)
    assert "full_determinism are not applied" in caplog.text
