"""A stream that another worker takes over neither repeats nor drops an event."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from rollq_schemas.codec.checkpoints import decode_chunk
from rollq_worker.jobs.response import Response, Splice


def event(index, text, created):
    return b"data: %b\n\n" % json.dumps({"created": created, "choices": [{"index": index, "text": text}]}).encode()


def interleaved(texts, order, created):
    left = [list(choice) for choice in texts]
    return [event(index, left[index].pop(0), created) for index in order] + [b"data: [DONE]\n\n"]


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.lists(st.text() | st.just('"created": 2\n\n'), max_size=4), min_size=1, max_size=3), st.data())
def test_each_choice_gets_its_events_once_and_with_the_first_time_stamp(texts, data):
    order = [index for index, choice in enumerate(texts) for _ in choice]
    first, second = (interleaved(texts, data.draw(st.permutations(order)), created) for created in (1, 2))
    sent = b"".join(first[: data.draw(st.integers(1, len(first)))])
    again, splice = b"".join(second), Splice(sent)
    cut = data.draw(st.integers(0, len(again)))
    whole = sent + splice.new_part(again[:cut]) + splice.new_part(again[cut:])
    *events, done, end = whole.split(b"\n\n")
    chunks = [json.loads(one.removeprefix(b"data: ")) for one in events]
    assert splice.has_caught_up and (done, end) == (b"data: [DONE]", b"")
    for index, choice in enumerate(texts):
        assert [one["choices"][0]["text"] for one in chunks if one["choices"][0]["index"] == index] == choice
    assert {one["created"] for one in chunks} <= {1}


def test_nothing_follows_a_response_that_departs_from_what_was_sent():
    splice = Splice(event(0, "a", 1) + event(0, "b", 1))
    assert splice.new_part(event(0, "a", 2)) == b"" and not splice.has_caught_up
    assert splice.new_part(event(0, "c", 2) + event(0, "d", 2)) == b"" and splice.has_departed


def test_the_error_of_a_dying_engine_is_not_stored_for_the_client():
    response = Response()
    response.start(200, "text/event-stream")
    response.write(event(0, '\ndata: {"error"', 1) + b'data: {"error": {"message": "dead"}}\n\ndata: [DONE]\n\n')
    assert decode_chunk(response.unstored_chunk()) == (0, event(0, '\ndata: {"error"', 1))
    assert response.unstored_chunk() is None and response.failure().message == "dead"
