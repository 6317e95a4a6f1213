"""verl's whole trainer on two FSDP2 ranks. Only `rollout.name` concerns rollq: the rest fits the run to a CPU."""

import json
import math
import pickle
import signal
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rollq import Client
from tests.harnesses import scripted_model
from tests.support.families import make_family, save_as_on_the_hub
from tests.support.images import file_of, picture
from tests.support.models import TOLERANCE, forward, make_model, save_model
from tests.support.tools import TOOLS, require
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet, python_path

pytestmark = pytest.mark.timeout(1500)

PARTS = Path(__file__).with_name("verl_parts")
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SETTINGS = {
    f"{ROLLOUT}.name": "rollq",
    # The task.
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 4,
    "data.max_prompt_length": 128,
    "data.max_response_length": 8,
    f"{ROLLOUT}.n": 8,
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.optim.lr": 1e-2,
    f"{ACTOR}.ppo_mini_batch_size": 4,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 16,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16,
    "reward.custom_reward_function.path": PARTS / "task.py",
    "trainer.n_gpus_per_node": 2,
    "trainer.total_training_steps": 3,
    "trainer.val_before_train": False,
    # verl then logs the extremes of exp(trainer's logprob - rollout's logprob).
    "algorithm.rollout_correction.rollout_is": "token",
    "trainer.logger": "file",
    # A CPU with two cores.
    "trainer.device": "cpu",
    "data.dataloader_num_workers": 0,
    f"{MODEL}.use_remove_padding": False,
    f"{MODEL}.enable_gradient_checkpointing": False,
    f"+{MODEL}.override_config.attn_implementation": "sdpa",
    f"{ACTOR}.use_torch_compile": False,
    f"+{ACTOR}.fsdp_config.mixed_precision": "{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}",
    f"{ROLLOUT}.agent.num_workers": 1,
    "reward.num_workers": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "ray_kwargs.ray_init.num_cpus": 32,
    "+ray_kwargs.ray_init.num_gpus": 4,
    "+ray_kwargs.ray_init.address": "local",
    "+ray_kwargs.ray_init.include_dashboard": False,
    "+ray_kwargs.ray_init._node_ip_address": "127.0.0.1",
    "+ray_kwargs.ray_init.object_store_memory": 200_000_000,
}
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "on_a_cpu",
    # verl lists its FSDP engine only under the names of accelerators.
    "VERL_ENGINE_DEVICE": "cuda",
    "TORCH_COMPILE_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "300",
}


def with_qwens_end_token(folder):
    """verl wants it in every Qwen's tokenizer."""
    for file in (*folder.glob("tokenizer*.json"), *folder.glob("*.jinja")):
        file.write_text(file.read_text().replace("<|end|>", "<|im_end|>"))
    return folder


class Verl:
    def __init__(self, client, fleet, home, sockets):
        self.client, self.fleet, self.folder, self.model = client, fleet, fleet.folder, fleet.folder / "model"
        self._environment = ENVIRONMENT | {"HOME": str(home), "RAY_TMPDIR": sockets, "PYTHONPATH": python_path(PARTS)}
        self._environment |= {"ROLLQ_REDIS": fleet.url, "ROLLQ_QUEUE": fleet.queue}
        self._environment["VERL_FILE_LOGGER_PATH"] = str(self.folder / "metrics.jsonl")
        self.write_data()

    def write_data(self, content="Task {}", wanted="<word", **columns):
        rows = [
            {"data_source": "toy", "prompt": [{"role": "user", "content": content.format(row)}]}
            | {"reward_model": {"ground_truth": wanted}, "extra_info": {"index": row}}
            | {name: column(row) for name, column in columns.items()}
            for row in range(16)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), self.folder / "data.parquet")

    async def start_worker(self, *flags):
        options = {"engine": "vllm", "model": self.model, "environment": environment_of("rebuild"), "lease": 5}
        return await self.fleet.spawn(self.client, *ENGINE_FLAGS, *flags, **options)

    def start(self, settings, *folders):
        data = self.folder / "data.parquet"
        paths = {f"{MODEL}.path": self.model, "data.train_files": data, "data.val_files": data}
        paths["trainer.default_local_dir"] = self.folder / "checkpoints"
        overrides = [f"{name}={value}" for name, value in (SETTINGS | paths | settings).items()]
        python = require(TOOLS / "verl" / "ready").with_name("bin") / "python"
        self.process = self.fleet.run(
            [python, "-m", "verl.trainer.main_ppo", f"hydra.run.dir={self.folder}", *overrides],
            self._environment | {"PYTHONPATH": python_path(PARTS, *folders)},
        )

    async def finish(self):
        assert await self.process.exit_status(1200) == 0, self.process.log[-8000:]
        assert "Error in _run_prompt" not in self.process.log
        return self.steps()

    def steps(self):
        file = self.folder / "metrics.jsonl"
        lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        return {line["step"]: line["data"] for line in lines if "critic/score/mean" in line["data"]}

    async def train_exactly(self, name, settings, *folders):
        """Run synchronously, and check verl's own measure of the gap at every step."""
        sampler = {"custom_sampler.path": PARTS / "recording.py", "custom_sampler.name": "Recording"}
        recording = {f"trainer.v1.sampler.{name}": value for name, value in sampler.items()}
        self.start(recording | {"+trainer.v1.sampler.sampler_kwargs.folder": self.folder} | settings, *folders)
        steps = await self.finish()
        ends = ("rollout_corr/rollout_is_min", "rollout_corr/rollout_is_max")
        gaps = {step: max(abs(math.log(metrics[end])) for end in ends) for step, metrics in steps.items()}
        print(f"\nverl, {name}: logprob gaps", {step: f"{gap:.1e}" for step, gap in gaps.items()})
        assert max(gaps.values()) < TOLERANCE
        # Once every sample has the full reward, a later step has no gradient.
        assert steps[min(steps)]["actor/grad_norm"] > 0
        for step in steps:
            versions = [(row["min_global_steps"], row["max_global_steps"]) for row in self.batch(step)]
            assert versions == [(step - 1, step - 1)] * 32
        return steps

    def batch(self, step):
        return pickle.loads((self.folder / f"train{step}.pickle").read_bytes())

    def gap_to(self, model, step, temperature=1.0):
        """The largest difference between a step's logprobs and those of transformers."""
        gaps = []
        for row in self.batch(step):
            tokens, start = row["input_ids"], row["prompt_len"]
            logprobs = (forward(model, tokens)[0][start - 1 : -1] / temperature).log_softmax(-1).numpy()
            expected = logprobs[np.arange(len(logprobs)), tokens[start:]]
            gaps.append(np.abs(expected - row["rollout_log_probs"])[row["response_mask"] == 1].max())
        return max(gaps)

    def assert_moves_from(self, model, **options):
        """The first step's rollouts are this model's. The second's are not, so a lost update would have shown."""
        assert self.gap_to(model, 1, **options) < TOLERANCE < self.gap_to(model, 2, **options) / 10

    async def history(self):
        return [(entry.adapter, entry.version, entry.kind) for entry in (await self.client.status()).publications][::-1]


@pytest.fixture
async def verl(client, fleet, home):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:
        yield Verl(client, fleet, home, sockets)


def save(kind, folder, seed=0):
    with_qwens_end_token(save_model(model := make_model(kind, seed), folder))
    return model


async def test_a_dense_model_trains_and_resumes_from_verls_checkpoint(verl):
    # The worker starts from other weights than the trainer's, so even version 0 must reach it.
    save("dense", verl.model, seed=1)
    await verl.start_worker()
    model, path = save("dense", verl.folder / "trainers"), verl.folder / "trainers"
    settings = {f"{MODEL}.path": path, f"{ROLLOUT}.temperature": 0.7, "trainer.save_freq": 2}
    settings[f"{ACTOR}.optim.lr"] = 2e-3
    first = await verl.train_exactly("dense", settings | {"trainer.val_before_train": True})
    verl.assert_moves_from(model, temperature=0.7)
    assert [version for _, version, _ in await verl.history()] == [0, 0, 1, 2, 3]

    resumed = {"trainer.resume_mode": "resume_path", "trainer.total_training_steps": 4}
    resumed["trainer.resume_from_path"] = verl.folder / "checkpoints" / "global_step_2"
    second = await verl.train_exactly("resumed", settings | resumed)
    assert (list(first), list(second)) == ([1, 2, 3], [3, 4])
    newest, _, again, undone, checkpointed, *_ = (await verl.client.status()).publications
    assert (newest.version, undone.version, again.version, again.stamp) == (4, 3, 2, checkpointed.stamp)


async def test_a_moe_model_brings_the_experts_for_replay(verl):
    model = save("moe", verl.model)
    await verl.start_worker()
    await verl.train_exactly("MoE", {f"{ROLLOUT}.enable_rollout_routing_replay": True})
    verl.assert_moves_from(model)
    for row in verl.batch(1):
        routers = forward(model, row["input_ids"][:-1])[1]
        for layer, router in zip((0, 2), routers, strict=True):
            assert (np.sort(row["routed_experts"][:-1, layer]) == np.sort(router.topk(2).indices)).all()


@pytest.mark.parametrize("load_format", ["dummy", "safetensors"])
async def test_lora_is_served_as_an_adapter_on_the_trainers_base(verl, load_format):
    save("dense", verl.model, seed=1)
    await verl.start_worker("--enable-lora")
    model = save("dense", verl.folder / "trainers")
    settings = {f"{MODEL}.path": verl.folder / "trainers", f"{MODEL}.lora_rank": 8}
    await verl.train_exactly(f"LoRA, {load_format}", settings | {f"{ROLLOUT}.load_format": load_format})
    verl.assert_moves_from(model)
    assert [entry[:2] for entry in await verl.history()][1:] == [(None, 0), *(("verl", step) for step in range(4))]


async def test_the_tool_loop_trains_on_both_turns(verl):
    script = {"Is it wet?": scripted_model.call("weather", city="Oslo"), "It rains in Oslo.": ["Yes."]}
    tokenizer = scripted_model.make_tokenizer([script])
    (model := scripted_model.make_model(tokenizer, script)).save_pretrained(verl.model)
    tokenizer.save_pretrained(verl.model)
    verl.write_data("Day {}. Is it wet?", wanted="see: [th]")
    await verl.start_worker()
    settings = {"data.max_prompt_length": 512, "data.max_response_length": 128, f"{ACTOR}.optim.lr": 1e-4}
    settings |= {f"{ROLLOUT}.multi_turn.enable": True, f"{ROLLOUT}.multi_turn.function_tool_path": PARTS / "task.py"}
    await verl.train_exactly("tool loop", settings | {f"{ROLLOUT}.agent.default_agent_loop": "tool_agent"})
    verl.assert_moves_from(model)
    for row in verl.batch(1):
        response, trained = row["input_ids"][row["prompt_len"] :], row["response_mask"] == 1
        assert "It rains in Oslo." in tokenizer.decode(response[~trained])
        assert tokenizer.decode(response[trained]).endswith("Yes.<|im_end|>")


async def test_a_vision_model_trains_on_images(verl):
    with_qwens_end_token(save_as_on_the_hub("qwen2.5-vl", make_family("qwen2.5-vl", 0), verl.model))
    verl.write_data("<image>Picture {}", images=lambda row: [{"bytes": file_of(picture(row, (112, 84)))}])
    await verl.start_worker("--max-model-len", "1024", "--limit-mm-per-prompt.video", "0")
    await verl.train_exactly("images", {}, TOOLS / "torchvision")
    results = await verl.client.attach(job.id for job in await verl.client.jobs()).results(60)
    assert {len(result.images) for result in results} == {1}


@pytest.mark.parametrize(("loss", "k"), [("forward_kl_topk", 32), ("k3", 1)])
async def test_a_teacher_scores_on_a_queue_of_its_own(verl, loss, k):
    save("dense", verl.model)
    teacher, path = save("dense", verl.folder / "large", seed=1), verl.folder / "large"
    await verl.start_worker()
    async with Client(verl.fleet.url, "teacher") as client, Fleet(verl.fleet.url, "teacher", path) as fleet:
        await fleet.spawn(client, *ENGINE_FLAGS, engine="vllm", model=path, environment=environment_of("rebuild"))
        settings = {"enabled": True, "nnodes": 1, "n_gpus_per_node": 2, "distillation_loss.loss_mode": loss}
        settings |= {"teacher_models.teacher_model.model_path": path, "distillation_loss.use_task_rewards": False}
        await verl.train_exactly(loss, {f"distillation.{name}": value for name, value in settings.items()})
    for row in verl.batch(3):
        logprobs = forward(teacher, row["input_ids"])[0].log_softmax(-1)[:-1].numpy()
        ids, scores = row["teacher_ids"][:-1], row["teacher_logprobs"][:-1]
        assert np.abs(np.take_along_axis(logprobs, ids.astype(np.int64), 1) - scores).max() < TOLERANCE
        expected = (
            np.sort(logprobs)[:, : -k - 1 : -1] if k > 1 else logprobs[range(len(ids)), row["input_ids"][1:], None]
        )
        assert np.abs(expected - scores).max() < TOLERANCE


SEPARATE = {
    f"{ROLLOUT}.nnodes": 1,
    f"{ROLLOUT}.checkpoint_engine.backend": "idle",
    f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "idle_transfer",
    "trainer.v1.separate_async.parameter_sync_step": 1,
}


@pytest.mark.parametrize(
    ("mode", "settings"), [("colocate_async", {}), ("separate_async", SEPARATE)], ids=["colocate", "separate"]
)
async def test_the_reward_rises_asynchronously_while_the_worker_is_killed_and_replaced(verl, mode, settings):
    save("dense", verl.model)
    worker = await verl.start_worker()
    verl.start({"trainer.v1.trainer_mode": mode, "trainer.total_training_steps": 14} | settings)
    await until(lambda: len(verl.steps()) >= 3 or verl.process.process.poll() is not None, 900)
    await until_status(verl.client, lambda status: status.running > 0)
    for process in (worker.engine_core(), worker.process):
        process.send_signal(signal.SIGKILL)
    killed_at = len(verl.steps())
    await verl.start_worker()

    rewards = [metrics["critic/score/mean"] for metrics in (await verl.finish()).values()]
    status = await verl.client.status()
    print(f"\nverl, {mode}: rewards {np.round(rewards, 2).tolist()}, with the worker killed after step {killed_at}")
    assert len(rewards) == 14 > killed_at + 3 and np.mean(rewards[-3:]) - np.mean(rewards[:3]) >= 0.3
    assert (status.version, status.failed, status.expired) == (14, 0, 0)


async def test_a_setting_that_the_fleet_cannot_honour_ends_the_run_at_its_start(verl):
    save("dense", verl.model)
    await verl.fleet.start()
    verl.start({f"{ROLLOUT}.quantization": "fp8"})
    assert await verl.process.exit_status(600) != 0
    assert "cannot honour quantization=fp8" in verl.process.log
    assert [kind for _, _, kind in await verl.history()] == ["start"]


async def test_an_asynchronous_run_ends_when_another_takes_over_its_queue(verl):
    model = save("dense", verl.model)
    await verl.fleet.start()
    await verl.client.pause()
    verl.start({"trainer.v1.trainer_mode": "colocate_async"})
    await until_status(verl.client, lambda status: status.queued > 0, 600)
    await verl.client.publish_model(model, verl.folder / "other")
    await verl.client.resume()
    assert await verl.process.exit_status(120) != 0
    assert "rollq ends this run, because another client has published weights" in verl.process.log
