"""Stored records: format 1 stays readable, and damage gives only clear errors."""

import contextlib
import pickle
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq import CorruptRecord, InvalidJob, Job, Sampling
from rollq_schemas.codec.checkpoints import decode_checkpoint, decode_chunk
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result, encode_result
from rollq_schemas.control import parse_control
from rollq_schemas.queue import arq as arq_codec
from rollq_schemas.text import is_printable
from tests.support import samples

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
DECODERS = {
    "tokens.job": decode_job,
    "text.job": decode_job,
    "chat.job": decode_job,
    "api.job": decode_job,
    "response.chunk": decode_chunk,
    "expired.result": decode_result,
    "two-tokens.checkpoint": decode_checkpoint,
}
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=400)

ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


def stored(name):
    return (FIXTURES / name).read_bytes()


@pytest.mark.parametrize(
    "job", [samples.TOKEN_JOB, samples.TEXT_JOB, samples.CHAT_JOB, samples.API_JOB], ids=lambda job: job.id
)
def test_jobs_of_format_1_decode_and_keep_their_digest(job):
    payload = stored(f"{job.id}.job")
    decoded = decode_job(payload)
    assert np.array_equal(decoded.prompt, job.prompt)
    assert msgspec.structs.replace(decoded, prompt=job.prompt) == job
    # Other bytes for the same job would make a resubmit after an upgrade a conflict.
    assert encode_job(job).payload == payload


def test_results_and_checkpoints_of_format_1_decode():
    assert decode_result(stored("expired.result")) == decode_result(encode_result(samples.RESULT)) == samples.RESULT
    assert decode_result(stored("expired.result")) != msgspec.structs.replace(
        samples.RESULT, rollouts=[samples.ROLLOUT] * 2
    )
    assert decode_checkpoint(stored("two-tokens.checkpoint")) == samples.TAILS
    assert decode_chunk(stored("response.chunk")) == (3, b"data")


def test_arrays_arrive_as_views_of_the_record():
    payload = encode_result(samples.RESULT)
    first = decode_result(payload).rollouts[0]
    for array in (first.token_ids, first.logprobs, first.experts):
        assert np.shares_memory(array, np.frombuffer(payload, np.uint8)) and not array.flags.writeable


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(CorruptRecord, match=r"format 2.*upgrade"):
        decode_job(msgspec.msgpack.encode((2, "job", {})))
    with pytest.raises(CorruptRecord, match=r"format 2.*upgrade"):
        parse_control({"format": "2"})


def decodes_or_says_why(name, payload):
    try:
        DECODERS[name](payload)
    except CorruptRecord as error:
        assert "does not decode" in str(error) and is_printable(str(error))
        return False
    return True


@SEEDED
@given(st.sampled_from(sorted(DECODERS)), st.data())
def test_damaged_bytes_give_only_clear_errors(name, data):
    payload = stored(name)
    at = data.draw(st.integers(0, len(payload) - 1))
    assert not decodes_or_says_why(name, payload[:at])
    decodes_or_says_why(
        name, payload[:at] + data.draw(st.binary(max_size=4)) + payload[at + data.draw(st.integers(0, 4)) :]
    )


@SEEDED
@given(st.sampled_from(sorted(DECODERS)), ANYTHING, st.data())
def test_a_wrong_value_anywhere_gives_only_clear_errors(name, value, data):
    record = node = msgspec.msgpack.decode(stored(name))
    key = 2
    while isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    node[key] = value
    decodes_or_says_why(name, msgspec.msgpack.encode(record))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(
    "body",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x81\xa4meta" + b"\x91" * 1_000_000 + b"\xc0",
    ],
    ids=["array", "map", "bytes", "nesting"],
)
def test_oversized_claims_are_refused(name, body):
    frame = msgspec.msgpack.encode((1, name.rpartition(".")[2], None))[:-1]
    assert not decodes_or_says_why(name, frame + body)


@pytest.mark.parametrize(
    "fields",
    [{"prompt": bytes(8_000_004)}, {"prompt": "x" * (65 << 20)}, {"n": 1025}, {"meta": bytes(65 << 20)}, {"other": 1}],
)
def test_workers_check_the_limits_again(fields):
    assert not decodes_or_says_why("text.job", msgspec.msgpack.encode((1, "job", {"id": "a", "prompt": "x"} | fields)))


@SEEDED
@given(st.sampled_from([*Job.__struct_fields__, *Sampling.__struct_fields__]), ANYTHING)
def test_whatever_passes_at_submit_decodes_on_a_worker(field, value):
    fields = {field: value} if field in Job.__struct_fields__ else {"sampling": Sampling(**{field: value})}
    with contextlib.suppress(InvalidJob):
        encoded = encode_job(Job(**{"prompt": [1]} | fields))
        assert decode_job(encoded.payload).id == encoded.job.id


@SEEDED
@given(st.sampled_from(["format", "epoch", "model", "weights", "adapter:a", "asleep", "rejected:weights"]), st.text())
def test_a_damaged_control_field_is_named(field, value):
    try:
        parse_control({field: value})
    except CorruptRecord as error:
        assert field in str(error)


def test_a_pickle_is_refused_undecoded():
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises((CorruptRecord, msgspec.DecodeError)):
            arq_codec.deserialize(pickle.dumps({"f": "rollout"}, protocol))
