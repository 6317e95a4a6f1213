"""Scoring jobs, their results and the flags of tokens stay readable. tests/fixtures/scoring1 holds their bytes."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from rollq import CorruptRecord, Job, Result, Rollout, Span
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result, encode_result
from rollq_schemas.jobs import Scoring
from rollq_schemas.results import NO_TOKENS, TopLogprobs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "scoring1"
IDS = np.array([[7, 151_000], [0, 2**24 - 1]], np.int32)
SCORING = Scoring(spans=[(1, 3)], top_k=2, top_ids=IDS.tobytes(), tokenizer="ab")
JOB = Job(id="score", prompt=[1, 2, 3], experts=False, scoring=SCORING)
ROLLOUT = Rollout(token_ids=np.array([2, 3], np.int32), logprobs=np.float32([-1, -2]), versions=[Span(1, "cd", 0, 2)])
TOP = TopLogprobs(IDS, np.float32([[-1, -3], [-2, -np.inf]]))
SCORES = Result(id="score", status="done", prompt_ids=NO_TOKENS, rollouts=[replace(ROLLOUT, top_logprobs=TOP)])
FLAGGED = replace(ROLLOUT, constrained=np.array([True, True]), forced=np.array([False, True]))
NARROWED = Result(id="form", status="done", prompt_ids=IDS[0], rollouts=[FLAGGED, ROLLOUT], constrained=True)


def test_the_stored_forms_decode():
    assert decode_job((FIXTURES / "score.job").read_bytes()).scoring == encode_job(JOB).job.scoring == SCORING
    assert decode_result((FIXTURES / "score.result").read_bytes()) == SCORES
    assert decode_result((FIXTURES / "narrowed.result").read_bytes()) == NARROWED


def test_an_id_that_needs_four_bytes_keeps_them():
    wide = replace(SCORES, rollouts=[replace(ROLLOUT, top_logprobs=replace(TOP, token_ids=IDS + 1))])
    assert decode_result(encode_result(wide)) == wide


def test_flags_that_do_not_cover_the_tokens_are_corrupt():
    with pytest.raises(CorruptRecord, match="one flag per token"):
        decode_result(encode_result(replace(NARROWED, rollouts=[replace(FLAGGED, forced=np.ones(9, bool))])))
