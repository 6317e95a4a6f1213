"""Embeddings, scores, transcription, images and the probe, each on a small trained model from the Hub."""

import base64
import contextlib
import http.server
import io
import re
import threading
import wave
from functools import partial

import numpy as np
import openai
import pytest
import torch
import transformers

from rollq import ControlError, Sampling, collate, make_probe
from tests.support.agents import converse, stream_of, through_sdk
from tests.support.gateway import gateway
from tests.support.models import assert_rows_match
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT, SMOLLM

pytestmark = pytest.mark.extra_models

TEXTS = ["Paris is the capital of France.", "Bananas are yellow."]


async def serve(fleet, client, model, *flags):
    await fleet.spawn(client, *ENGINE_FLAGS, *flags, engine="vllm", model=model, environment=ENVIRONMENT)


async def test_embeddings_match_transformers(client, fleet):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    await serve(fleet, client, name)
    async with gateway(fleet) as api:
        served = [item.embedding for item in (await api.embeddings.create(model=name, input=TEXTS)).data]
        with pytest.raises(openai.NotFoundError, match="cannot serve"):
            await api.completions.create(model=name, prompt="x")
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    for text, vector in zip(TEXTS, served, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        assert np.abs((mean / mean.norm()).numpy() - vector).max() < 1e-3
    assert (await client.generate(["x"], timeout=60))[0].error.code == "unsupported"


async def test_scores_and_ranks_match_transformers(client, fleet):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    await serve(fleet, client, name)
    async with gateway(fleet) as api:
        scored = await api.post("/score", body={"queries": query, "documents": TEXTS}, cast_to=object)
        ranked = await api.post("/rerank", body={"query": query, "documents": TEXTS[::-1]}, cast_to=object)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    pairs = transformers.AutoTokenizer.from_pretrained(name)([query] * 2, TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        assert np.abs(model(**pairs).logits[:, 0].numpy() - [item["score"] for item in scored["data"]]).max() < 1e-3
    assert [item["index"] for item in ranked["results"]] == [1, 0]


async def test_a_transcription_runs(client, fleet):
    name, file = "openai/whisper-tiny@169d4a4341b33bc18d8881c4b69c2e104e1cc0af", io.BytesIO()
    samples = (8000 * np.sin(np.arange(32_000) * 2 * np.pi * 440 / 16_000)).astype("<i2")
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    await serve(fleet, client, name)
    async with gateway(fleet) as api:
        heard = await api.audio.transcriptions.create(
            model=name, file=("a.wav", file.getvalue()), language="en", temperature=0
        )
    (job,) = await client.jobs()
    assert (job.state, job.version) == ("done", 0) and heard.text.strip()


async def test_an_inline_image_is_seen_and_a_url_is_not_fetched(client, fleet, tmp_path):
    from PIL import Image

    def chat(url):
        question = {"type": "text", "text": "What colour is this image? Answer in one word."}
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}]

    def inline(colour):
        Image.new("RGB", (64, 64), colour).save(tmp_path / "image.png")
        return "data:image/png;base64," + base64.b64encode((tmp_path / "image.png").read_bytes()).decode()

    name, visits = "HuggingFaceTB/SmolVLM-256M-Instruct", []
    small = ("--max-model-len", "1024", "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}')
    await serve(fleet, client, name, *small, "--limit-mm-per-prompt.image", "1")
    sampling = Sampling(max_tokens=6, temperature=0)
    (red,) = await client.generate([chat(inline("red"))], sampling, n=2, timeout=300)
    assert ["red" in rollout.text.lower() for rollout in red.rollouts] == [True, True]

    class Counter(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Counter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outside = [chat(f"http://127.0.0.1:{server.server_port}/a.png"), chat(f"file://{tmp_path}/image.png")]
        assert [result.status for result in await client.generate(outside, sampling, timeout=60)] == ["failed"] * 2
        async with gateway(fleet) as api:
            blue = await api.chat.completions.create(
                model=name, messages=chat(inline("blue")), max_tokens=6, temperature=0
            )
            for messages in outside:
                with pytest.raises(openai.APIStatusError):
                    await api.chat.completions.create(model=name, messages=messages, max_tokens=1)
        server.shutdown()
    assert "blue" in blue.choices[0].message.content.lower() and visits == []

    episode = await client.episode(sampling=sampling)
    reply = await episode.chat(first := chat(inline("red")))
    await episode.chat([*first, reply, {"role": "user", "content": "Say it again."}])
    assert "red" in reply["content"].lower() and len(episode.turns) == 2
    print([branch.reason for branch in episode.branches])
    assert np.array_equal(episode.turns[1].prompt_ids[: len(red.prompt_ids) - 1], red.prompt_ids[:-1])


async def test_the_probe_passes_a_healthy_bfloat16_model_from_the_hub_and_catches_wrong_ones(client, fleet):
    name = SMOLLM
    repository, _, commit = name.partition("@")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, repository, revision=commit)
    await serve(fleet, client, name, "--dtype", "bfloat16", "--max-model-len", "512")
    question = [{"role": "user", "content": "Tell a story."}]
    (result,) = await client.generate([question], Sampling(max_tokens=64, ignore_eos=True, seed=0), n=4, timeout=120)
    rollouts = [[*result.prompt_ids, *rollout.token_ids] for rollout in result.rollouts]
    versions = iter(range(1, 100))

    async def judge(label, model, passes):
        for text, token_ids in (("random ids", None), ("rollouts", rollouts)):
            with pytest.raises(ControlError, match=r"by (.*) on average") as caught:
                await client.update_weights(next(versions), name, probe=make_probe(model, token_ids, tolerance=1e-9))
            print(label, text, re.search("by (.*) on average", str(caught.value))[1])
            with contextlib.nullcontext() if passes else pytest.raises(ControlError, match="probe failed"):
                await client.update_weights(next(versions), name, probe=make_probe(model, token_ids))

    await judge("bfloat16", load(dtype=torch.bfloat16), True)
    model = load(dtype=torch.float32)
    await judge("float32", model, True)
    model.model.layers[15].mlp.down_proj.weight.data.zero_()
    await judge("one matrix zeroed", model, False)
    (after,) = await client.generate([question], Sampling(max_tokens=2), timeout=120)
    assert after.rollouts[0].versions[0].version == (await client.status()).version > 0


async def test_conversations_that_echo_a_trained_model_are_one_row_each(client, fleet):
    await serve(fleet, client, SMOLLM, "--max-model-len", "1024", "--kv-cache-memory-bytes", "1G")
    name, revision = SMOLLM.split("@")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    tokenizer, conversations = transformers.AutoTokenizer.from_pretrained(name, revision=revision), {}

    async def solve(episode, task):
        conversations[episode] = await converse(through_sdk(episode.base_url), f"{task}: write an odd poem")
        return 1

    sampling = Sampling(max_tokens=48, temperature=1.2, seed=0)
    stream = stream_of(client, range(6), solve, group_size=8, batch_size=6, sampling=sampling, timeout=500)
    (groups,) = [groups async for groups in stream]
    assert_rows_match(model, batch := collate(groups, pad_id=0), 1.2, tolerance=1e-3)
    assert batch.episode.tolist() == list(range(48))
    again = sum(
        episode.turns[-1].prompt_ids.tolist()
        != tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        for episode, messages in conversations.items()
    )
    print(f"{again} of 48 would have been tokenised in another way")
    assert again > 0
