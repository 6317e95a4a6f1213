"""AReaL's own trainer on its CPU platform, with a gateway in the place of its vLLM servers."""

import asyncio
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.support.gateway import trainers_gateway, url_of
from tests.support.models import TOLERANCE, forward, make_model, save_model
from tests.support.servers import free_port
from tests.support.tools import TOOLS, require
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.timeout(900)

PROMPTS, SAMPLES = 2, 2


def settings(model, root, steps, tokens, staleness):
    run = {"experiment_name": "toy", "trial_name": "one"}
    files = run | {"fileroot": str(root)}
    actor = run | {"path": str(model), "backend": "fsdp:d1", "dtype": "float32", "attn_impl": "sdpa"}
    # AReaL packs a micro-batch's sequences, and only FlashAttention keeps them apart. So each gets one of its own.
    actor |= {"mb_spec": {"n_mbs": PROMPTS * SAMPLES}, "ppo_n_minibatches": 1, "gradient_checkpointing": False}
    actor |= {"optimizer": {"lr": 1e-3, "warmup_steps_proportion": 0}, "kl_ctl": 0}
    actor |= {"reward_norm": {"mean_level": "group", "std_level": "group", "group_size": SAMPLES}}
    rollout = run | {"backend": "vllm:d1", "consumer_batch_size": PROMPTS, "max_concurrent_rollouts": PROMPTS}
    return run | {
        "total_train_steps": steps,
        "tokenizer_path": str(model),
        "cluster": {"fileroot": str(root), "name_resolve": {"nfs_record_root": str(root / "names")}},
        "actor": actor,
        "rollout": rollout | {"max_head_offpolicyness": staleness},
        "gconfig": {"n_samples": SAMPLES, "max_new_tokens": tokens, "ignore_eos": True},
        "train_dataset": {"path": "unused", "type": "rl", "batch_size": PROMPTS, "num_workers": 0},
        "saver": files | {"freq_steps": 1},
        **dict.fromkeys(("evaluator", "recover", "stats_logger"), files),
    }


@pytest.fixture
def model(tmp_path):
    return save_model(make_model("dense", 0), tmp_path / "model")


@pytest.fixture
def start_worker(client, fleet, model):
    options = {"engine": "vllm", "model": model, "lease": 5, "checkpoint_interval": 0.1}
    return lambda: fleet.spawn(client, *ENGINE_FLAGS, environment=environment_of("rebuild"), **options)


@pytest.fixture
def start_trainer(fleet, model, home, tmp_path):
    def start(http, **options):
        (config := tmp_path / "toy.yaml").write_text(json.dumps(settings(model, tmp_path / "run", **options)))
        environment = {"AREAL_SPMD_MODE": "1", "AREAL_LLM_SERVER_ADDRS": url_of(http).removeprefix("http://")}
        environment |= {"HOME": str(home), "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
        torchrun = [
            require(TOOLS / "areal") / "bin/torchrun",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        script = [Path(__file__).with_name("areal_trainer.py"), "--config", config, "+actor.weight_update_mode=disk"]
        return fleet.run(torchrun + script, environment)

    return start


def gaps(model, run):
    """The largest gap to the weights that AReaL names for a token, and the smallest that the version before shows."""
    folders = [model, *sorted(run.rglob("*globalstep*"), key=lambda folder: int(folder.name.rpartition("step")[2]))]
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    rollouts, right, wrong = [*map(json.loads, (run / "rollouts.jsonl").read_text().splitlines())], [], []
    for rollout in rollouts:
        tokens, logprobs, versions = (np.array(rollout[name]) for name in ("input_ids", "logprobs", "versions"))
        for version in set(versions) - {-1}:
            for by, found in [(version, right), (version - 1, wrong)][: version + 1]:
                expected = forward(models[by], tokens)[0].log_softmax(-1)[np.arange(len(tokens) - 1), tokens[1:]]
                found.append(np.abs(expected.numpy() - logprobs[1:])[versions[1:] == version].max())
    continued = sum(len(set(rollout["versions"]) - {-1}) > 1 for rollout in rollouts)
    print(f"\n{len(rollouts)} rollouts, {continued} over several versions: gap {max(right):.1e}", end=" ")
    print(f"(at least {min(wrong):.1e} with the version before)")
    return max(right), min(wrong), continued


async def test_three_synchronous_steps(client, fleet, model, tmp_path, start_worker, start_trainer):
    async with trainers_gateway(fleet) as http:
        trainer = start_trainer(http, steps=3, tokens=32, staleness=0)
        await start_worker()
        assert await trainer.exit_status(600) == 0, trainer.log[-5000:]
    # With one update a step, this is AReaL's own measure of its logprobs against those of the rollouts.
    own = [abs(float(value)) for value in re.findall(r"update/approx_kl/m(?:ax|in)\s+│\s+(\S+)", trainer.log)]
    print(f"\nAReaL's own gap over {len(own) // 2} steps: {max(own):.1e}")
    assert len(own) == 6 and max(own) < TOLERANCE and (await client.status()).version == 3
    right, wrong, _ = gaps(model, tmp_path / "run")
    assert right < TOLERANCE < wrong


async def test_partial_rollouts_go_on_through_the_death_of_the_only_worker(
    client, fleet, model, tmp_path, start_worker, start_trainer
):
    async with trainers_gateway(fleet) as http:
        trainer = start_trainer(http, steps=5, tokens=1000, staleness=2)
        doomed = await start_worker()
        await until_status(
            client, lambda status: (status.version >= 2 and not status.paused) or has_ended(trainer), 600
        )
        await until(lambda: not any((tmp_path / "run").rglob("weight_update*")))
        doomed.engine_core().kill()
        doomed.signal(signal.SIGKILL)
        _, status = await asyncio.gather(start_worker(), trainer.exit_status(600))
        assert status == 0 and (await client.status()).version == 5, trainer.log[-5000:]
    right, wrong, continued = gaps(model, tmp_path / "run")
    assert right < TOLERANCE < wrong and continued


def has_ended(trainer):
    return trainer.process.poll() is not None
