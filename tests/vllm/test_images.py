"""Images on real vLLM. Every row is checked against transformers, through `collate` and the model's own processor."""

import asyncio
import base64
import functools
import http.server
import json
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import rollq
from rollq import ApiRequest, Job, RollqError, Sampling, Session, collate
from rollq_schemas.codec.images import with_image_urls
from tests.support.agents import anthropic_sdk, sdk, stream_of, user
from tests.support.batches import logprobs_of
from tests.support.images import asking, file_of, picture, pixels, processor_of, url_of
from tests.support.models import TOLERANCE, chosen, output_logits
from tests.support.waiting import freeze_after_progress, until

SHORT = Sampling(max_tokens=12)


@pytest.fixture
def noise(vision):
    """Pictures that need no resizing, which the worker would do with torchvision and this process with Pillow."""

    def of(seed, across=3, down=3):
        side = 32 if vision.kind == "qwen3-vl-moe" else 28
        return picture(seed, (side, side) if vision.kind == "gemma3" else (across * side, down * side))

    return of


@pytest.fixture
def files(noise):
    return [file_of(noise(seed, *shape)) for seed, shape in enumerate([(3, 3), (4, 2), (3, 3), (2, 5)])]


def assert_true(rig, groups, rows):
    batch = collate(groups, pad_id=0, processor=processor_of(rig.first_folder))
    assert len(batch.input_ids) == rows
    expected = logprobs_of(rig.models[0], batch).detach().numpy()
    gap = np.abs(expected - batch.logprobs[:, 1:])[batch.loss_mask[:, 1:]].max()
    print(f"{rig.kind}: the largest gap is {gap:.1e}")
    assert gap < TOLERANCE


async def episodes_of(rig, solve, tasks=(0,), group_size=1):
    stream = stream_of(
        rig.client, tasks, solve, sampling=SHORT, group_size=group_size, batch_size=len(tasks), timeout=300
    )
    (groups,) = [groups async for groups in stream]
    assert [episode.error for group in groups for episode in group] == [None] * len(tasks) * group_size
    return groups


async def test_a_job_returns_the_images_that_the_model_saw(vision, files, noise):
    (exif := Image.Exif())[0x0112] = 6
    sideways, photo = file_of(noise(5, 4, 2), "JPEG", exif=exif), file_of(noise(6), "JPEG")
    (clear := noise(7)).putalpha(noise(8).convert("L"))
    prompts = [
        [asking(files[0], "same?", files[0], photo)],
        [asking(sideways, file_of(clear), file_of(noise(9).convert("P")))],
        [asking({"type": "image", "image": noise(1, 4, 2)}, "what?")],
        [user("no image")],
    ]
    results = await vision.client.generate(prompts, SHORT, n=2, timeout=300)
    assert results[0].images == [files[0], files[0], photo] and results[3].images == []
    assert np.array_equal(pixels(results[1].images[0]), np.rot90(pixels(sideways), -1))
    assert [pixels(file).shape[2:] for file in results[1].images] == [(3,)] * 3
    assert np.array_equal(pixels(results[2].images[0]), pixels(files[1]))
    assert_true(vision, results, 8)


async def test_six_episodes_of_three_turns_with_images_are_six_rows(vision, files, noise):
    async def solve(episode, task):
        messages = [asking("look", noise(10))]
        messages += [await episode.chat(messages), user("go on")]
        messages += [await episode.chat(messages), asking("and", files[1], noise(10))]
        await episode.chat(messages)
        return 1

    groups = await episodes_of(vision, solve, group_size=6)
    for episode in groups[0]:
        assert [[len(turn.images) for turn in branch.turns] for branch in episode.branches] == [[1, 1, 3]]
    assert_true(vision, groups, 6)


async def test_a_tools_image_joins_in_every_dialect(vision, files):
    first, second = (base64.b64encode(file).decode() for file in files[:2])

    async def chat(url):
        api, messages = sdk(url).chat.completions, [asking(files[0], "look")]
        reply = (await api.create(model="policy", messages=messages)).choices[0].message.model_dump(exclude_none=True)
        messages += [reply, asking("done", files[1], role="tool") | {"tool_call_id": "1"}]
        async for _ in await api.create(model="policy", messages=messages, stream=True):
            pass

    async def responses(url):
        api, parts = (
            sdk(url).responses,
            [{"type": "input_image", "image_url": url_of(one), "detail": "auto"} for one in files],
        )
        answer = await api.create(model="policy", input=[{"role": "user", "content": parts[:1]}])
        output = {"type": "function_call_output", "call_id": "1", "output": parts[1:2]}
        await api.create(model="policy", input=[output], previous_response_id=answer.id)

    async def messages(url):
        def image(data):
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

        api, history = anthropic_sdk(url).messages, [{"role": "user", "content": [image(first)]}]
        reply = await api.create(model="policy", messages=history, max_tokens=100)
        output = {"type": "tool_result", "tool_use_id": "1", "content": [image(second)]}
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [output]}]
        await api.create(model="policy", messages=history, max_tokens=100)

    async def solve(episode, task):
        await {"chat": chat, "responses": responses, "messages": messages}[task](episode.base_url)
        return 1

    groups = await episodes_of(vision, solve, ["chat", "responses", "messages"])
    assert [[turn.images for turn in episode.turns] for (episode,) in groups] == [[files[:1], files[:2]]] * 3
    assert_true(vision, groups, 3)


async def test_a_changed_or_dropped_image_starts_a_branch(vision, files):
    async def solve(episode, task):
        reply = await episode.chat([asking(files[0], "look")])
        messages = [asking(files[2], "look"), reply, asking(files[1])]
        messages += [await episode.chat(messages), asking(files[3])]
        await episode.chat([user("an old screenshot"), *messages[1:]])
        return 1

    groups = await episodes_of(vision, solve)
    images = [branch.turns[-1].images for branch in groups[0][0].branches]
    assert images == [[files[0]], [files[2], files[1]], [files[1], files[3]]]
    assert_true(vision, groups, 3)


async def test_an_image_at_a_url_comes_back_and_a_new_one_there_starts_a_branch(vision, files, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        messages = [asking({"type": "image", "url": f"http://127.0.0.1:{server.server_port}/a.png"})]
        episode = await vision.client.episode(sampling=SHORT)
        for file in (files[0], files[0], files[2]):
            (tmp_path / "a.png").write_bytes(file)
            messages += [await episode.chat(messages), user("again")]
        server.shutdown()
    first, second = episode.branches
    assert [turn.images for turn in (*first.turns, *second.turns)] == [[files[0]], [files[0]], [files[2]]]
    assert len(first.turns) == 2 and "image 1 is another one" in second.reason
    assert_true(vision, [episode], 2)


async def test_an_image_that_the_template_passes_over_is_an_error(vision, files):
    template = "{% for message in messages %}{% for part in message.content %}a{% endfor %}{% endfor %}"
    request = ApiRequest("/v1/chat/completions", {"messages": [asking(files[1])], "chat_template": template})
    jobs = [Job(prompt=[asking(files[1])], chat_template=template), Job(request=request)]
    for result in await (await vision.client.submit(jobs)).results(120):
        assert "marks no place" in result.error.message and result.attempts == 1


async def test_token_ids_run_with_their_images_and_never_without(vision, files):
    client, session = vision.client, Session([asking(files[0], "or", files[1])])
    for _ in range(3):
        await session.generate(client, SHORT, timeout=120)
        session.extend([1, 2, 3])
    jobs = [
        Job(prompt=session.token_ids, images=images, sampling=SHORT) for images in (files[:2], None, files[:1], files)
    ]
    whole, *misfits = await (await client.submit(jobs)).results(120)
    assert whole.images == files[:2] and np.array_equal(whole.prompt_ids, session.token_ids)
    assert [(result.error.code, "placeholder" in result.error.message) for result in misfits] == [
        ("invalid_job", True)
    ] * 3
    assert_true(vision, [session, whole], 2)


async def test_a_requeued_job_and_turn_keep_their_tokens_and_images(vision, files):
    client, length = vision.client, 80 if "TRITON_INTERPRET" in vision.environment else 600
    sampling = Sampling(max_tokens=length, ignore_eos=True)
    episode = await client.episode(sampling=sampling)
    await client.pause(timeout=60)
    batch = await client.submit(Job(prompt=[asking(files[1], "go")], sampling=sampling))
    call = asyncio.create_task(episode.chat([asking(files[3], "go")]))
    ids = await until(lambda: _open_jobs(client, 2))
    await freeze_after_progress(client, ids)
    await client.pause("handback", timeout=60)
    await client.resume()
    (result,), _ = await batch.results(120), await asyncio.wait_for(call, 120)
    for turn, file in ((result, files[1]), (episode.turns[0], files[3])):
        assert turn.rollouts[0].continued > 0 and (turn.rollouts[0].restarted, turn.images) == (0, [file])
    assert_true(vision, [result, episode.turns[0]], 2)


async def _open_jobs(client, count):
    ids = [job.id for job in await client.jobs() if job.state == "queued"]
    return ids if len(ids) == count else None


async def test_a_placeholder_is_never_drawn_and_the_logprobs_stay_plain(vision):
    """The bias makes a model that all but always wants a placeholder. All these share the engine's batches."""
    bias, favoured = torch.zeros(320), {300: 30, 302: 20}
    bias[[*favoured]] = torch.tensor([*favoured.values()], dtype=bias.dtype)
    plain = [{}, {"temperature": 0}, {"temperature": 0.5, "seed": 1, "logprobs": 1}]
    narrowed = [{"top_k": 1}, {"top_p": 0.5}, {"min_p": 0.5}, {"allowed_token_ids": [1, 300]}]
    jobs = [Job(prompt="text", sampling=Sampling(max_tokens=8, logit_bias=favoured, **one)) for one in plain + narrowed]
    body = {"prompt": "text", "max_tokens": 8, "logit_bias": {str(token): value for token, value in favoured.items()}}
    requests = [Job(request=ApiRequest("/v1/completions", body | one)) for one in (*plain[:2], narrowed[0])]
    results = await (await vision.client.submit(jobs + requests)).results(120)
    # A batch in which every sample is greedy takes a path of its own.
    results += await vision.client.generate(["text"], jobs[1].sampling, timeout=120)
    for result, options in zip(results, [*plain, *narrowed, *plain[:2], narrowed[0], plain[1]], strict=True):
        (rollout,) = result.rollouts
        assert not np.isin(rollout.token_ids, [*favoured]).any()
        if options in narrowed:
            assert {*favoured} <= {*result.sampling.blocked_token_ids}
            continue
        logits = (output_logits(vision.models[0], result, rollout) + bias) / (options.get("temperature") or 1)
        assert result.sampling.blocked_token_ids is None
        assert rollout.logprobs == pytest.approx(chosen(logits, rollout), abs=TOLERANCE)
    assert (results[2].rollouts[0].top_logprobs.token_ids == 300).all()


async def test_a_placeholder_in_a_prompts_text_is_an_error(vision, noise):
    client = vision.client
    unseen = file_of(noise(11))
    typed = [[user("a <|image_pad|>")], [asking("a <|image_pad|>", unseen)]]
    requests = [Job(request=ApiRequest("/v1/chat/completions", {"messages": chat})) for chat in typed]
    for result in await (await client.submit([*requests, *(Job(prompt=chat) for chat in typed)])).results(120):
        assert "placeholder <|image_pad|> with no image" in result.error.message and result.attempts == 1
    # vLLM's cache must not take an image for sent because a refused request has had it.
    request = ApiRequest("/v1/chat/completions", {"messages": [asking(unseen)], "max_tokens": 4})
    (result,) = await (await client.submit(Job(request=request))).results(120)
    assert result.images == [unseen], result.error


async def test_processor_options_come_back_and_media_that_do_not_are_refused_by_collate(vision):
    if vision.kind == "gemma3":
        pytest.skip("its images all have one size")
    # Pillow and torchvision resize a plain colour alike.
    chats = [[asking(Image.new("RGB", (84, 84), colour))] for colour in ("red", "blue")]
    small, chats = {"max_pixels": 64 * 64}, list(map(with_image_urls, chats))
    jobs = [Job(prompt=chats[0], sampling=SHORT, mm_processor_kwargs=options) for options in (None, small)]
    body = {"messages": chats[0], "max_tokens": 4}
    jobs += [Job(request=ApiRequest("/v1/chat/completions", body | {"mm_processor_kwargs": small}))]
    jobs += [Job(request=ApiRequest("/v1/chat/completions/batch", body | {"messages": chats}))]
    plain, *resized, both = await (await vision.client.submit(jobs)).results(120)
    with pytest.raises((RollqError, ValueError), match="several prompts"):
        collate([both], pad_id=0, processor=processor_of(vision.first_folder))
    if "TRITON_INTERPRET" in vision.environment:
        assert all("--trust-request-mm-kwargs" in result.error.message for result in resized)
        return
    assert all(one.mm_processor_kwargs == small and len(one.prompt_ids) < len(plain.prompt_ids) for one in resized)
    assert_true(vision, [plain, *resized], 3)


async def test_a_data_sets_images_are_seen(vision, files, tmp_path):
    import pandas

    rows = [
        {"prompt": [user("<image>or<image>")], "images": [{"bytes": file, "path": None} for file in pair]}
        for pair in (files[:2], files[2:0:-1])
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "in.parquet")
    greedy, where = Sampling(max_tokens=6, temperature=0), {"redis": vision.fleet.url, "queue": vision.fleet.queue}
    await asyncio.to_thread(rollq.run, tmp_path / "in.parquet", tmp_path / "out.jsonl", sampling=greedy, **where)
    written = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda row: row["id"])
    results = await vision.client.generate([[asking(file, "or", files[1])] for file in files[::2]], greedy, timeout=120)
    assert not np.allclose(results[0].rollouts[0].logprobs, results[1].rollouts[0].logprobs, atol=10 * TOLERANCE)
    for row, result in zip(written, results, strict=True):
        assert row["rollouts"][0]["logprobs"] == pytest.approx(result.rollouts[0].logprobs, abs=TOLERANCE)
