"""Images through the queue, on the simulated engine, to which every image is the same tokens."""

import dataclasses
import pickle

import pytest

from rollq import InvalidJob, Job, Session
from rollq_worker.engines.base import Placeholders
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.agents import SHORT, only_episode, sdk, through_sdk, user
from tests.support.images import asking, file_of, picture

FILES = [file_of(picture(seed, (200, 200))) for seed in range(6)]
SIZE = len(FILES[0])


def stored_bytes(server, queue):
    keys = [key for kind in ("spec", "result", "progress") for key in server.admin.keys(f"rollq:{{{queue}}}:{kind}:*")]
    return sum(map(server.admin.strlen, keys))


async def test_a_jobs_equal_images_are_stored_once_and_all_come_back(client, fleet, server, queue):
    await fleet.start()
    batch = await client.submit(Job(prompt=[asking(FILES[0], "or", FILES[1], FILES[0])], sampling=SHORT, n=4))
    (result,) = await batch.results(30)
    assert result.images == [FILES[0], FILES[1], FILES[0]]
    assert 2 * SIZE < stored_bytes(server, queue) < 2.1 * SIZE


@pytest.mark.parametrize("kept", [6, 3])
async def test_an_episodes_images_are_stored_once_even_if_it_keeps_only_the_last(client, fleet, server, queue, kept):
    await fleet.start()
    episode, replies = await client.episode(sampling=SHORT), []
    for turn in range(len(FILES)):
        shown = [asking(file, "see") if turn - at < kept else user("gone") for at, file in enumerate(FILES[: turn + 1])]
        history = [message for pair in zip(shown, replies, strict=False) for message in pair]
        replies.append(await episode.chat([*history, shown[-1]]))
    await episode.finish(1)
    expected = [FILES[max(0, end - kept) : end] for end in range(1, 7)]
    for copy in (episode, await client.episode(episode.id), pickle.loads(pickle.dumps(episode))):
        assert [turn.images for turn in copy.turns] == expected and len(copy.branches) == (1 if kept == 6 else 4)
    assert (await client.result(episode.turns[-1].id)).images == expected[-1]
    # A job holds them as base64.
    assert stored_bytes(server, queue) < 1.4 * 6 * SIZE and len(pickle.dumps(episode)) < 1.1 * 6 * SIZE


async def test_another_image_under_the_same_tokens_starts_a_branch(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        chat = through_sdk(episode.base_url)
        reply = await chat([asking(FILES[0], "see")])
        await chat([asking(FILES[1], "see"), reply, user("again")])
        return 1

    first, second = (await only_episode(client, solve)).branches
    assert second.token_ids[: len(first.token_ids)].tolist() == first.token_ids.tolist()
    assert (first.turns[0].images, second.turns[0].images) == (FILES[:1], FILES[1:2])
    assert second.reason == "the agent changed message 1 of turn 1"


async def test_a_response_that_follows_another_has_its_images(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        previous = {}
        for file in (FILES[0], FILES[1], FILES[0]):
            part = {"type": "input_image", "image_url": asking(file)["content"][0]["image_url"]["url"]}
            answer = await sdk(episode.base_url).responses.create(input=[asking(part)], **previous)
            previous = {"previous_response_id": answer.id}
        return 1

    (branch,) = (await only_episode(client, solve)).branches
    assert branch.turns[-1].images == [FILES[0], FILES[1], FILES[0]]


async def test_a_sessions_later_turns_have_its_images_and_do_not_store_them(client, fleet, server, queue):
    await fleet.start()
    session = Session([asking(picture(0, (200, 200)), FILES[1])])
    for _ in range(3):
        await session.generate(client, SHORT, timeout=30)
    assert session.next_job().images[1] == FILES[1] and stored_bytes(server, queue) < 2.1 * SIZE
    last = await client.result(session._stored[-1].id)
    assert last.images == session.next_job().images


async def test_a_sampled_placeholder_never_becomes_data(client, fleet):
    class Careless(SimEngine):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.info = dataclasses.replace(self.info, placeholders=Placeholders(tuple(range(self.info.vocab_size))))

    await fleet.start(Careless)
    (result,) = await client.generate([[1]], SHORT, timeout=30)
    assert (result.error.code, result.rollouts) == ("bad_tokens", [])


async def test_a_bad_image_is_refused_before_the_call_is_made(client):
    episode = await client.episode(sampling=SHORT)
    with pytest.raises(InvalidJob, match="PNG, JPEG"):
        await episode.chat([asking({"type": "image", "image": b"no image"})])
