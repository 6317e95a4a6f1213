"""What is refused at submit, and that it is refused by name."""

import numpy as np
import pytest

from rollq import InvalidJob, Job, Sampling, StructuredOutputs
from rollq_schemas.codec.jobs import decode_job, encode_job


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def cyclic():
    value = []
    value.append(value)
    return value


BAD_FIELDS = [
    ({"prompt": np.zeros(2_000_001, np.int32)}, "over the limit of 2,000,000"),
    ({"prompt": "x" * (64 << 20)}, "64 MiB"),
    ({"prompt": []}, "empty"),
    ({"prompt": ""}, "empty"),
    ({"prompt": None}, "prompt must be"),
    ({"prompt": b"\x01\x00\x00\x00"}, "not bytes"),
    ({"prompt": {1, 2}}, "integer ids"),
    ({"prompt": [1.0]}, "integer ids"),
    ({"prompt": [True]}, "integer ids"),
    ({"prompt": [[1, 2]]}, "flat list"),
    ({"prompt": [1, -100]}, "negative token id -100"),
    ({"prompt": [2**32 + 1]}, "outside 0 to"),
    ({"prompt": ["a", "b"]}, "list of strings"),
    ({"prompt": "\ud800"}, "surrogate"),
    ({"prompt": [{"content": "no role"}]}, r"prompt\[0\] must be a chat message"),
    ({"prompt": [{"role": "user", "content": [{"type": "video_url", "video_url": "x"}]}]}, "content"),
    ({"n": 1025}, r"\$\.n"),
    ({"n": 0}, r"\$\.n"),
    ({"n": True}, r"\$\.n"),
    ({"id": "é" * 129}, "256 bytes"),
    ({"id": "a\nb"}, "control character"),
    ({"id": ""}, "non-empty"),
    ({"id": 7}, r"\$\.id"),
    ({"tag": "a\tb"}, "tag contains"),
    ({"meta": "x" * 2**26}, "64 MiB"),
    ({"meta": nested(65)}, "deeper than 64"),
    ({"meta": cyclic()}, "deeper than 64"),
    ({"meta": object()}, "cannot be stored"),
    ({"deadline": float("inf")}, "deadline"),
    ({"min_version": 3, "max_version": 2}, "above max_version"),
    ({"sampling": {"temprature": 1}}, "unknown field `temprature`"),
]
BAD_SETTINGS = [
    ({"max_tokens": 8.0}, "max_tokens"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": "0.7"}, "temperature"),
    *(
        ({name: float("nan")}, name)
        for name in ("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty")
    ),
    ({"logit_bias": {1: float("nan")}}, "logit_bias"),
    ({"logit_bias": {"1": 1.0}}, "logit_bias"),
    ({"stop": [""]}, "stop"),
    ({"min_tokens": 9, "max_tokens": 8}, "above max_tokens"),
    ({"allowed_token_ids": [1], "blocked_token_ids": [1]}, "nothing can be sampled"),
    ({"structured_outputs": StructuredOutputs()}, "exactly one"),
]
CASES = [*BAD_FIELDS, *(({"sampling": Sampling(**settings)}, words) for settings, words in BAD_SETTINGS)]


@pytest.mark.parametrize(("fields", "words"), CASES, ids=[words for _, words in CASES])
def test_a_bad_job_is_refused_by_name(fields, words):
    with pytest.raises(InvalidJob, match=words) as caught:
        encode_job(Job(**{"prompt": [1]} | fields))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 400


def test_jobs_at_the_limits_pass():
    job = Job(id="é" * 128, prompt=np.full(2_000_000, 2**31 - 1), n=1024, meta=nested(64))
    encoded = encode_job(job)
    decoded = decode_job(encoded.payload)
    assert np.array_equal(decoded.prompt, job.prompt) and decoded.meta == job.meta
    assert len(encoded.payload) < 8_000_000 + 1000


def test_equal_content_has_one_digest_however_it_is_spelled():
    spellings = [
        Job(id="a", prompt=[1, 2], sampling=Sampling(max_tokens=4, top_p=0.5), deadline=5.0),
        Job(id="a", prompt=(1, 2), sampling=Sampling(max_tokens=np.int64(4), top_p=np.float32(0.5)), deadline=5),
        Job(
            id="a",
            prompt=np.array([1, 2], ">u2"),
            sampling={"max_tokens": 4, "top_p": 0.5, "temperature": 1},
            deadline=5,
            n=1,
        ),
    ]
    assert len({encode_job(job).digest for job in spellings}) == 1
    assert encode_job(Job(id="a", prompt=[1, 2], deadline=5)).digest != encode_job(spellings[0]).digest
