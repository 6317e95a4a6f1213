"""TRL's distillation trainers, with a student and two teachers behind one gateway. transformers judges the numbers.

Each trainer trains a LoRA adapter, since TRL sends full weights only from a GPU. The tests watch what passes between
a trainer's parts, and change nothing in it but what `on_a_cpu` says.
"""

import asyncio
import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from trl.experimental import async_distillation, gold, iw_opd, sdft, sdpo, server_distillation
from trl.generation.vllm_client import VLLMClient

from rollq import Client
from tests.support.gateway import trainers_gateway, url_of
from tests.support.models import TOLERANCE, adapted, forward, long_prompt, make_model, make_tokenizer, save_model
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.workers import Fleet

pytestmark = pytest.mark.timeout(900)

CHATS = [[{"role": "user", "content": f"task {number}"}] for number in range(256)]
PROMPTS = [{"prompt": chat} for chat in CHATS]
# IW-OPD divides its loss by the length of these replies, though it samples others in their place.
DIALOGUES = [{"messages": [*chat, {"role": "assistant", "content": "a reply"}]} for chat in CHATS]
LENGTH, STEPS = 8, 20
# Each queue's build of vLLM and its flags. SDFT asks the student's workers for their top 100.
QUEUES = {
    "student": ("rebuild", "--enable-lora", "--max-loras", "6", "--max-logprobs", "100"),
    "math": ("rebuild",),
    "code": ("official",),
}
TRAINING = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "max_completion_length": LENGTH}
TRAINING |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1}
TRAINING |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def model_of(queue):
    """A teacher is the student after a change that an adapter can learn."""
    student, seed = make_model("dense", 0), list(QUEUES).index(queue)
    return adapted(student, seed, r=2, lora_alpha=8).merge_and_unload() if seed else student


@pytest.fixture(scope="module")
async def served(shared_server, tmp_path_factory):
    """The URLs and the folders. Each trainer finds there the adapters of the one before, as after a restart."""
    folder = tmp_path_factory.mktemp("trl")
    async with contextlib.AsyncExitStack() as stack:
        fleets, starts = {}, []
        for queue, (build, *flags) in QUEUES.items():
            client = await stack.enter_async_context(Client(shared_server.url, queue))
            model = save_model(model_of(queue), folder / queue)
            fleets[queue] = await stack.enter_async_context(
                Fleet(shared_server.url, queue, tmp_path_factory.mktemp(queue))
            )
            options = {"engine": "vllm", "model": model, "environment": environment_of(build)}
            starts.append(fleets[queue].spawn(client, *ENGINE_FLAGS, *flags, **options))
        await asyncio.gather(*starts)
        async with trainers_gateway(
            fleets["student"], "--queue", "math", "--queue", "code", "--timeout", "120"
        ) as http:
            teachers = {queue: f"{url_of(http)}/queues/{queue}" for queue in ("math", "code")}
            yield SimpleNamespace(
                student=url_of(http), **teachers, folder=str(folder / "student"), output=str(folder / "out")
            )


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    """The asynchronous trainer demands FlashAttention, which needs a GPU, and asks for the name of that GPU."""

    def attention(module, query, key, value, mask, *, cu_seq_lens_q=None, scaling=None, **_):
        sample = torch.bucketize(torch.arange(query.shape[2]), cu_seq_lens_q, right=True)
        mask = (sample[:, None] == sample).tril()
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("packed_like_flash", attention)
    monkeypatch.setattr(transformers.modeling_utils, "lazy_import_flash_attention", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "cpu")
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1"):
        yield


def logprobs_of(model, tokens):
    """Row i is the distribution of token i + 1."""
    return forward(model, tokens)[0][:-1].log_softmax(-1).numpy()


def gap_of_the_top(expected, ids, logprobs):
    """It is small only if these are the likeliest ids, in order, each with its own logprob."""
    best = -np.sort(-expected)[:, : np.shape(ids)[1]]
    return max(np.abs(np.take_along_axis(expected, np.array(ids), 1) - logprobs).max(), np.abs(best - logprobs).max())


@torch.no_grad()
def kl(student, teacher):
    """The student's KL from the teacher over the whole vocabulary, on its own samples for new prompts."""
    chats = [[{"role": "user", "content": f"task {number}"}] for number in range(300, 428)]
    tokens = torch.tensor(make_tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    torch.manual_seed(0)
    for _ in range(LENGTH):
        tokens = torch.cat([tokens, torch.multinomial(student(tokens).logits[:, -1].softmax(-1), 1)], 1)
    ours, theirs = (model(tokens).logits[:, -LENGTH - 1 : -1].log_softmax(-1) for model in (student, teacher))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def assert_distilled(trainer, metric):
    student, teacher = trainer.model.eval(), model_of("math")
    student.set_attn_implementation("sdpa")
    before, after = kl(model_of("student"), teacher), kl(student, teacher)
    own = [entry[metric] for entry in trainer.state.log_history if metric in entry]
    figures = f"KL {before:.3f} -> {after:.3f}, its {metric} {np.mean(own[:3]):.3f} -> {np.mean(own[-3:]):.3f}"
    print(f"\n{type(trainer).__name__}: {figures}")
    assert after < 0.9 * before


def assert_small(gap, what):
    print(f"\n{what}: gap {gap:.0e}")
    assert gap < TOLERANCE


def train_asynchronously(served, rows, **settings):
    """The trainer, and the largest gap in the teachers' logprobs that reached its loss."""
    kernel = {"attn_implementation": "packed_like_flash"}
    config = async_distillation.AsyncDistillationConfig(
        served.output, vllm_server_base_url=served.student, model_init_kwargs=kernel, **TRAINING | settings
    )
    trainer = async_distillation.AsyncDistillationTrainer(
        served.folder, config, Dataset.from_list(rows), peft_config=LoraConfig(target_modules="all-linear")
    )
    with mock.patch.object(trainer, "compute_loss", wraps=trainer.compute_loss) as loss:
        trainer.train()
    teachers, gaps, k = [model_of(name) for name in config.teacher_server_urls], {}, config.teacher_top_k
    for call in loss.call_args_list:
        row = {name: value[0].numpy() for name, value in call.args[1].items() if value.ndim > 1}
        for sample in np.split(np.arange(row["attention_mask"].sum()), np.flatnonzero(row["position_ids"] == 0)[1:]):
            scored = sample[row["completion_mask"][sample] == 1]
            teacher = row["teacher_id_idx"][scored[0]] if len(teachers) > 1 else 0
            expected = logprobs_of(teachers[teacher], row["input_ids"][sample])[-len(scored) :]
            ids, logprobs = row["teacher_topk_ids"][scored], row["teacher_topk_logprobs"][scored]
            sampled = row["input_ids"][scored]
            gap = np.abs(logprobs[ids == sampled[:, None]] - expected[np.arange(len(scored)), sampled]).max()
            gaps[teacher] = max(gaps.get(teacher, 0), gap, gap_of_the_top(expected, ids[:, :k], logprobs[:, :k]))
    assert len(gaps) == len(teachers)
    return trainer, max(gaps.values())


def test_the_asynchronous_trainer_lowers_its_kl(served):
    settings = {"teacher_server_urls": {"math": served.math}, "max_steps": STEPS, "token_budget": 480}
    trainer, gap = train_asynchronously(served, PROMPTS, **settings)
    assert_distilled(trainer, "jsd")
    assert_small(gap, "its teacher")


def test_each_row_is_scored_by_its_own_teacher(served):
    urls = {"math": served.math, "code": served.code}
    rows = [{"prompt": chat, "teacher_id": list(urls)[index % 2]} for index, chat in enumerate(CHATS)]
    settings = {"teacher_top_k": 20, "temperature": 0.7, "top_p": 0.9, "beta": {"math": 0.5, "code": 1.0}}
    # With several rollouts at once, the faster teacher's could fill these few steps.
    settings |= {"max_concurrent_rollouts": 1, "max_steps": 2, "token_budget": 160}
    _, gap = train_asynchronously(served, rows, teacher_server_urls=urls, **settings)
    assert_small(gap, "two teachers")


def test_a_teacher_temperature_ends_the_run_with_its_reason(served):
    settings = {"teacher_server_urls": {"math": served.math}, "teacher_temperature": 2.0, "max_steps": 1}
    with pytest.raises(RuntimeError) as caught:
        train_asynchronously(served, PROMPTS, **settings)
    assert "cannot apply a temperature" in str(caught.value.__cause__)


def gap_of_scores(model, sequences, prompt_lengths, scores):
    gaps = []
    for index, (tokens, start) in enumerate(zip(sequences, prompt_lengths, strict=True)):
        expected = logprobs_of(model, tokens)[start - 1 :]
        sampled = expected[np.arange(len(expected)), tokens[start:]]
        gaps.append(np.abs(sampled - np.ravel(scores["actual_logprobs"][index])).max())
        gaps.append(gap_of_the_top(expected, scores["logprob_token_ids"][index], scores["logprobs"][index]))
    return max(gaps)


def train_in_step(served, kind, config, *, teacher=None, rows=PROMPTS, arguments=None, **settings):
    """The trainer, and the largest gap in the scores that it got. They are its own model's if `teacher` is None."""
    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": served.student}
    trainer = kind(
        model=transformers.AutoModelForCausalLM.from_pretrained(served.folder),
        args=config(
            served.output, **TRAINING | server | {"per_device_train_batch_size": 16, "max_steps": STEPS} | settings
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=make_tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear"),
        **arguments or {},
    )
    gaps, ask = [], VLLMClient.get_sequence_logprobs

    def ask_and_check(client, sequences, prompt_lengths, **options):
        scores = ask(client, sequences, prompt_lengths, **options)
        gaps.append(gap_of_scores(teacher or trainer.model, sequences, prompt_lengths, scores))
        return scores

    with mock.patch.object(VLLMClient, "get_sequence_logprobs", ask_and_check):
        trainer.train()
    return trainer, gaps


def test_the_server_trainer_lowers_its_kl(served):
    classes = server_distillation.ServerDistillationTrainer, server_distillation.ServerDistillationConfig
    trainer, gaps = train_in_step(served, *classes, teacher=model_of("math"), teacher_model_server_url=served.math)
    assert_distilled(trainer, "loss")
    assert_small(max(gaps), "its teacher")


def test_the_importance_weighted_trainer_lowers_its_kl(served):
    settings = {"use_teacher_server": True, "teacher_model_server_url": served.math}
    classes = iw_opd.IWOPDTrainer, iw_opd.IWOPDConfig
    trainer, gaps = train_in_step(served, *classes, teacher=model_of("math"), rows=DIALOGUES, **settings)
    assert_distilled(trainer, "loss")
    assert_small(max(gaps), "its teacher")


def test_the_stable_trainer_lowers_its_kl(served):
    arguments = {"teacher_model": model_of("math")}
    trainer, _ = train_in_step(served, trl.DistillationTrainer, trl.DistillationConfig, arguments=arguments)
    assert_distilled(trainer, "loss")


def test_gold_lowers_its_kl(served):
    arguments = {"teacher_model": model_of("math")}
    trainer, _ = train_in_step(
        served, gold.GOLDTrainer, gold.GOLDConfig, rows=DIALOGUES, arguments=arguments, lmbda=1.0
    )
    assert_distilled(trainer, "loss")


def mean_id(completion_ids, **_):
    return [float(np.mean(ids)) for ids in completion_ids]


@pytest.mark.parametrize("name", ["sdft", "sdpo"])
def test_self_distillation_gets_the_scores_of_its_current_adapter(served, name):
    classes = (sdft.SDFTTrainer, sdft.SDFTConfig) if name == "sdft" else (sdpo.SDPOTrainer, sdpo.SDPOConfig)
    settings = {"use_teacher_server": True, "teacher_model_kind": "live", "max_steps": 3}
    arguments = {"reward_funcs": mean_id} if name == "sdpo" else {}
    rows = [row | {"privileged_context": "a hint"} for row in PROMPTS]
    _, gaps = train_in_step(served, *classes, rows=rows, arguments=arguments, **settings)
    assert len(gaps) >= 3
    assert_small(max(gaps), name)


def test_grpo_in_server_mode_samples_from_its_current_adapter(served):
    arguments = {"reward_funcs": mean_id}
    trainer, _ = train_in_step(served, trl.GRPOTrainer, trl.GRPOConfig, arguments=arguments, max_steps=3)
    name = "sampling/sampling_logp_difference/max"
    gaps = [entry[name] for entry in trainer.state.log_history if name in entry]
    assert len(gaps) == 3
    assert_small(max(gaps), "GRPOTrainer")


@pytest.mark.parametrize("queue", ["math", "code"])
async def test_long_sequences_with_different_top_k_at_once_and_a_top_k_past_the_limit(served, queue):
    client, sequences = VLLMClient(getattr(served, queue)), [long_prompt(seed, 140).tolist() for seed in (1, 1)]
    asks = (asyncio.to_thread(client.get_sequence_logprobs, sequences, [1, 130], k) for k in (1, 20))
    gap = max(gap_of_scores(model_of(queue), sequences, [1, 130], scores) for scores in await asyncio.gather(*asks))
    assert_small(gap, queue)
    with pytest.raises(Exception, match=r"400.*max allowed: 20"):
        client.get_sequence_logprobs(sequences, [1, 130], 21)
