"""The manual's examples that need a real engine, and the released manuals' ```py blocks.

Those blocks are fragments. Each runs here with the names that its page takes for granted. Ray, SkyRL and verl are not
installed, so stand-ins take the place of their classes. Everything else is real.
"""

import asyncio
import contextlib
import itertools
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import datasets
import openai
import pandas
import peft
import polars
import pytest
import torch
import trl
from arq.connections import RedisSettings

from rollq import ApiRequest, Job, Sampling, SyncClient, make_probe
from rollq_worker.settings import load_settings
from tests.support.gateway import gateway
from tests.support.manuals import MODEL, blocks, connect, examples, of_all_releases, run_block, run_script
from tests.support.models import assert_matches, make_model
from tests.support.releases import RELEASES
from tests.support.training import nudge
from tests.support.updates import served
from tests.support.workers import BIN


def fragments(release):
    """Each page's fragments, by the name of the page's test."""
    pages = blocks("py", release).items()
    return {"test_" + page.removesuffix(".md").replace("-", "_").lower(): found for page, found in pages}


def pytest_generate_tests(metafunc):
    """In `make test-all`, a page's test runs that page of each release."""
    if "page" in metafunc.fixturenames:
        name = metafunc.function.__name__
        released = of_all_releases(lambda release: {name: "".join(fragments(release).get(name, []))})
        cases = [
            pytest.param(release, marks=pytest.mark.extra_models) for (release, _), code in released.items() if code
        ]
        metafunc.parametrize("page", cases, indirect=True)


class Page:
    def __init__(self, name, release):
        self.release, self.unrun = release, fragments(release)[name]

    def next(self):
        return self.unrun.pop(0)

    async def run(self, replacing=(), **names):
        """Run the next fragment and return its variables. `replacing` swaps what only a reader's machine has."""
        source = self.next()
        for theirs, ours in dict(replacing).items():
            assert theirs in source
            source = source.replace(theirs, str(ours))
        await run_block(source, names)
        return SimpleNamespace(**names)


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    """The page that the test is named after."""
    monkeypatch.chdir(tmp_path)
    yield (page := Page(request.node.originalname, request.param))
    assert page.unrun == []


@pytest.fixture
async def trainer(dense, monkeypatch):
    """A blocking client of the dense worker, which is at version 0 for the length of the test."""
    connect(dense.fleet, monkeypatch)
    await dense.client.update_weights(0, dense.first_folder, rollback=True)
    with SyncClient() as client:
        yield client
    await dense.client.wake()
    await dense.serve()


async def test_the_present_examples_that_need_a_model(dense, trainer, tmp_path, monkeypatch):
    async def run(name):
        return SimpleNamespace(**await run_script(unrun.pop(name).replace(MODEL, str(dense.first_folder))))

    async def assert_serves(version, model):
        (result,) = await dense.client.generate([[1, 2, 3]], Sampling(max_tokens=4), timeout=120)
        assert_matches(result, {version: model})

    unrun = {name: source for name, source in examples().items() if MODEL in source}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    ranks = await run("loop.md:3")
    assert ranks.gap.metrics["rollq/gap/max"] < 1e-4 and ranks.model.lm_head.weight.grad.any()
    loop = await run("loop.md:1")
    assert (len(loop.batch.input_ids), loop.batch.versions.max(), loop.version) == (8, 2, 3)
    await assert_serves(3, loop.model)
    await assert_serves(7, (await run("weights.md:1")).model)
    assert [entry.kind for entry in trainer.status().publications[:3]] == ["transfer", "checkpoint", "delta"]
    await run("trainers.md:1")
    assert trainer.status().version > 8 and unrun == {}


@pytest.mark.parametrize("release", RELEASES)
def test_every_page_with_fragments_has_a_test(release):
    assert [name for name in fragments(release) if name not in globals()] == []


async def test_api(dense, page):
    messages = [{"role": "user", "content": "hello"}]
    # The manuals share a queue, so each needs a session of its own.
    own = {"episode-7": (session := f"episode-7-{page.release}")}
    async with gateway(dense.fleet) as api:
        ours = {"http://127.0.0.1:8000/v1": api.base_url, "policy": (await api.models.list()).data[0].id}
        # A random model would otherwise go on to the end of its context.
        ours["messages=messages"] = "messages=messages, max_tokens=8"
        await page.run(own | ours, openai=openai, messages=messages)
    with SyncClient(dense.fleet.url, dense.fleet.queue) as client:
        (turn,) = (await page.run(own, client=client)).turns
        assert turn.session == session and turn.rollouts[0].token_count > 0
        short = {'"messages": messages': '"messages": messages, "max_tokens": 8'}
        direct = await page.run(short, client=client, Job=Job, ApiRequest=ApiRequest, messages=messages)
    assert direct.result.response.json()["object"] == "chat.completion"


@contextlib.contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


async def test_drop_in(page, tmp_path):
    """test_drop_in_fleet.py trains with these settings. Here TRL's own classes check the page's spelling of them."""
    trainer, config = mock.create_autospec(trl.AsyncGRPOTrainer), partial(trl.AsyncGRPOConfig, use_cpu=True, bf16=False)
    names = {"AsyncGRPOTrainer": trainer, "AsyncGRPOConfig": config, "LoraConfig": peft.LoraConfig}
    await page.run(shared_folder=str(tmp_path), **names, **dict.fromkeys(["model", "dataset", "reward"]))
    assert trainer.call_args.kwargs["args"].vllm_server_base_url.endswith(":8000")


async def test_episodes(dense, page, monkeypatch, capsys):
    connect(dense.fleet, monkeypatch)
    await page.run()
    assert capsys.readouterr().out.count("rewards [") == 2


async def test_weights(page, dense, trainer, tmp_path):
    model, steps = make_model("dense", 60), itertools.count()
    names = {"client": trainer, "model": model, "steps": 2, "train_step": lambda model: nudge(model, next(steps))}
    await page.run({"s3://bucket/run": f"file://{tmp_path}"}, **names)
    (result,) = await dense.client.generate([[1, 2, 3]], Sampling(max_tokens=4), timeout=120)
    assert_matches(result, {2: served(model)})


async def test_control(page, dense, trainer, tmp_path):
    async def assert_serves(version, model):
        (result,) = await dense.client.generate([[1, 2, 3]], Sampling(max_tokens=8), timeout=60)
        assert_matches(result, {version: model})

    def train_step(model, _batch):
        assert trainer.status().asleep
        model.load_state_dict(make_model("dense", 9).state_dict())

    model = make_model("dense", 7)
    model.save_pretrained(tmp_path / "7")
    recent = [list(range(1, 30))]
    await page.run(client=dense.client, path=tmp_path / "7", model=model, make_probe=make_probe, recent_rollouts=recent)
    await assert_serves(7, model)
    await page.run(client=trainer, model=(model := make_model("dense", 8)), trainer_ip="127.0.0.1")
    await assert_serves(8, model)
    names = {"client": trainer, "model": model, "train_step": train_step, "batch": None, "torch": torch}
    await page.run({"/dev/shm/weights": tmp_path / "weights"}, **names)
    await assert_serves(9, model)


async def test_deployment(page):
    ray = SimpleNamespace(remote=lambda **_: lambda function: SimpleNamespace(remote=function))
    await page.run(ray=ray, subprocess=(processes := mock.Mock()), MODEL="org/model")
    (command,) = processes.run.call_args.args
    settings = load_settings(command[2:], {})
    assert (command[:2], settings.model, len(settings.engine_args)) == (["rollq", "worker"], "org/model", 2)


async def test_files(page, fleet, tmp_path, monkeypatch):
    connect(fleet, monkeypatch)
    await fleet.start()
    (tmp_path / "in.jsonl").write_text('{"id": "007", "prompt": "hi"}\n')
    for output in ("out.jsonl", "out/"):
        assert await fleet.run([BIN / "rollq", "run", "in.jsonl", "-o", output]).exit_status() == 0
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    libraries = {"pandas": pandas, "polars": polars, "datasets": datasets}
    *frames, splits = [eval(line, libraries) for line in page.next().splitlines()]
    assert [list(table["id"]) for table in (*frames, splits["train"])] == [["007"]] * 3


async def test_rollouts(page, client, fleet):
    await fleet.spawn(client)
    made = await page.run({'"default"': repr(fleet.queue)}, settings=RedisSettings.from_dsn(fleet.url))
    await made.pool.aclose()
    assert [rollout.token_count for rollout in made.result.rollouts] == [64] * 8


async def test_trainer_adapters(page, dense, trainer, client, fleet, tmp_path):
    config = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    config |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    with mock.patch.dict("os.environ", TRL_EXPERIMENTAL_SILENCE="1"):
        await page.run(
            GRPOTrainer=trl.GRPOTrainer,
            GRPOConfig=lambda _: trl.GRPOConfig(tmp_path, **config),
            model=str(dense.first_folder),
            dataset=datasets.Dataset.from_dict({"prompt": ["a", "b"]}),
            reward=lambda completions, **_: [float(len(text)) for text in completions],
        )
    assert trainer.status().version == 2

    await fleet.start(sim_experts="2x2x8")
    names = {"url": fleet.url, "queue": fleet.queue, "SkyRLGymGenerator": mock.Mock(), "AgentLoopWorker": mock.Mock()}
    names |= dict.fromkeys(["generator_config", "gym_config", "tokenizer"])
    rollout = SimpleNamespace(prompt_length=8, response_length=8)
    names["config"] = SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout))
    engine = (await page.run(**names)).engine
    output = await engine.generate({"prompt_token_ids": [[1]], "sampling_params": {"max_tokens": 3}})
    assert len(output["rollout_expert_indices"][0]) == 3
    await engine.teardown()
    llm_client = (await page.run(**names)).llm_client
    with mock.patch.dict(sys.modules, {"verl.workers.rollout.replica": SimpleNamespace(TokenOutput=SimpleNamespace)}):
        assert len((await llm_client.generate("a", prompt_ids=[1], sampling_params={"max_tokens": 3})).token_ids) == 3
    await llm_client.close()


async def test_trainers(page, dense, trainer, tmp_path):
    if page.release == "2005cee":
        batches, tokenizer = [], SimpleNamespace(pad_token_id=0)
        names = {"loader": [[[1, 2]]] * 3, "model": make_model("dense", 61), "tokenizer": tokenizer}
        made = await page.run({"cuda": "cpu", "512": 4}, train_step=lambda _, batch: batches.append(batch), **names)
        assert [(len(batch.input_ids), batch.versions.max()) for batch in batches] == [(8, 0), (8, 1), (8, 2)]
    else:
        made = await page.run({"HuggingFaceTB/SmolLM2-135M-Instruct": dense.first_folder})
        assert (len(made.batch.input_ids), made.batch.versions.max(), made.version) == (8, 2, 3)
    (result,) = await dense.client.generate([[1, 2, 3]], Sampling(max_tokens=4), timeout=120)
    assert_matches(result, {3: made.model})

    jobs = [Job(prompt=[1], sampling=Sampling(max_tokens=2)) for _ in range(3)]
    with one_rank():
        made = await page.run(client=trainer, jobs=jobs, rank=0, world_size=1, torch=torch)
    assert [result.id for result in made.groups] == [job.id for job in jobs]

    (tmp_path / "test_mine.py").write_text(page.next())
    run = await asyncio.to_thread(subprocess.run, [BIN / "pytest", "-q"], capture_output=True, text=True)
    assert "1 passed" in run.stdout, run.stdout


async def test_worker(page, client, fleet, tmp_path, monkeypatch):
    connect(fleet, monkeypatch)
    own_code = "async def score(ctx): ...\nasync def load_judge(ctx): open('loaded', 'w').close()\n"
    (tmp_path / "mymodule.py").write_text(own_code + page.next())
    worker = fleet.run([BIN / "arq", "mymodule.WorkerSettings"], {"ROLLQ_ENGINE": "sim", "ROLLQ_NAME": "mine"})
    await worker.joined(client, "mine")
    assert (tmp_path / "loaded").exists()
