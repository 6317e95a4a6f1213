import copy

import numpy as np
import pytest
import torch

from rollq import Sampling, Session, collate, pack
from tests.support.batches import PADDINGS, logprobs_of
from tests.support.images import asking, file_of, picture, processor_of
from tests.support.models import EOS, TOLERANCE, long_prompt
from tests.support.vllm_flags import REASONING
from tests.support.waiting import until


def replayed(model, experts, layers):
    """A copy of `model` whose routers weigh the given experts instead of choosing their own."""
    model = copy.deepcopy(model)
    for layer in layers:
        forced = experts[:, :, layer].flatten(0, 1).long()

        def replay(router, _inputs, output, forced=forced):
            weights = output[0].softmax(-1).gather(1, forced)
            return output[0], weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights, forced

        model.model.layers[layer].mlp.gate.register_forward_hook(replay)
    return model


@torch.no_grad()
def logprob_gap(model, batch):
    return (logprobs_of(model, batch) - batch.logprobs[:, 1:])[batch.loss_mask[:, 1:]].abs().max().item()


async def test_model_inputs_give_the_rollouts_logprobs_in_every_padding(rig):
    model, results = copy.deepcopy(await rig.serve()), []
    for prompt, tokens in [(40, 9), (17, 24), (150, 3)]:
        sampling = Sampling(max_tokens=tokens, ignore_eos=True, seed=0)
        results += await rig.client.generate([long_prompt(prompt, prompt)], sampling, n=2, timeout=120)
    assert results[0].model_type == model.config.model_type
    batches = [collate(results, pad_id=EOS, padding=padding, device="cpu") for padding in PADDINGS]
    batches += [micro for share in pack(results, ranks=2, max_tokens=200, device="cpu") for micro in share]
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        gaps = [logprob_gap(model, batch) for batch in batches]
        print(f"largest gap of {rig.kind} with {attention}: {max(gaps):.1e}")
        assert max(gaps) < TOLERANCE


async def test_model_inputs_give_a_vision_models_logprobs_with_and_without_images(vision):
    # These sizes need no resizing, which the worker does with torchvision and this process would do with Pillow.
    sizes = {"qwen2.5-vl": [(140, 56), (56, 112)], "gemma3": [(28, 28)] * 2}.get(vision.kind, [(160, 64), (64, 96)])
    wide, tall = (file_of(picture(seed, size)) for seed, size in enumerate(sizes))
    chats = [[asking("a", wide, "b", tall)], [asking("no image")], [asking(tall, "c")]]
    results = await vision.client.generate(chats, Sampling(max_tokens=6, ignore_eos=True), n=2, timeout=120)
    model, processor = vision.models[results[0].rollouts[0].versions[0].version], processor_of(vision.first_folder)
    options = {"processor": processor, "device": "cpu"}
    paddings = PADDINGS[:3] if vision.kind == "gemma3" else PADDINGS
    batches = [collate(results, pad_id=EOS, padding=padding, **options) for padding in paddings]
    batches += [micro for share in pack(results, ranks=2, max_tokens=150, **options) for micro in share]
    gaps = [logprob_gap(model, batch) for batch in batches]
    print(f"largest gap of {vision.kind}: {max(gaps):.1e}")
    assert max(gaps) < TOLERANCE


@pytest.mark.parametrize("padding", PADDINGS)
async def test_replayed_experts_give_the_rollouts_logprobs_and_shifted_ones_do_not(moe, padding):
    results = []
    for prompt, tokens in [(40, 9), (17, 24)]:
        sampling = Sampling(max_tokens=tokens, ignore_eos=True, seed=0)
        results += await moe.client.generate([long_prompt(prompt, prompt)], sampling, n=2, experts=True, timeout=120)
    batch = collate(results, pad_id=EOS, padding=padding, device="cpu")
    (version,) = batch.versions[batch.loss_mask].unique().tolist()
    gaps = {
        shift: logprob_gap(replayed(moe.models[version], batch.experts.roll(shift, 1), results[0].moe_layers), batch)
        for shift in (0, 1, -1)
    }
    print("largest gap by shift:", gaps)
    assert gaps[0] < TOLERANCE
    assert min(gaps[1], gaps[-1]) > 100 * TOLERANCE


async def test_a_sessions_joined_expert_rows_replay(moe):
    session = Session(long_prompt(1, 150), experts=True)
    for turn in range(3):
        await session.generate(moe.client, Sampling(max_tokens=12, ignore_eos=True), timeout=120)
        session.extend(long_prompt(turn, 130))
    assert [len(turn.experts) for turn in session.turns] == [161, 142, 142]
    batch = collate([session], pad_id=EOS, device="cpu")
    model = moe.models[session.turns[0].versions[0].version]
    assert batch.token_count.tolist() == [36]
    assert logprob_gap(replayed(model, batch.experts, [0, 2]), batch) < TOLERANCE


@pytest.mark.extra_models
async def test_later_turns_hit_the_prefix_cache_on_two_workers(dense, server):
    client, sampling = dense.client, Sampling(max_tokens=8, ignore_eos=True)
    # A checkpoint, which a worker that joins late can load whatever earlier tests have published.
    await client.update_weights(*dense.next_checkpoint(), rollback=True)
    second = await dense.start_worker(*REASONING)
    try:
        await client.wait_for_workers(2, timeout=120)
        sessions = [Session(long_prompt(9000 + index)) for index in range(6)]
        homes = [dense.worker.id] * 3 + [second.id] * 3

        async def take_turn(session, waiting_workers):
            # A job goes to its session's worker only while that one asks for work.
            await until(lambda: server.admin.zcard(f"rollq:{{{client.queue}}}:idle") == waiting_workers)
            (result,) = await (await client.submit(session.next_job(sampling))).results(120)
            session.record(result)
            session.extend(long_prompt(len(session.turns), 130))
            return result.worker

        for away, share in ((second.id, sessions[:3]), (dense.worker.id, sessions[3:])):
            await client.pause(worker=away)
            for session in share:
                await take_turn(session, 1)
            await client.resume(worker=away)
        later = [await take_turn(session, 2) for session in sessions * 2]
    finally:
        second.stop()
    cached = np.array([[turn.cached_tokens for turn in session.turns] for session in sessions])
    print("cached tokens by session and turn:", cached.tolist())
    assert later == homes * 2
    # Whole blocks of 128 tokens, out of the 308 and 446 that earlier turns computed.
    assert (cached == [0, 256, 384]).all()
    model = dense.models[(await client.status()).version]
    assert logprob_gap(model, collate(sessions, pad_id=EOS, device="cpu")) < TOLERANCE
