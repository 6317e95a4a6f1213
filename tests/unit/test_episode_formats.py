"""What an episode stores stays readable. tests/fixtures/episodes1 holds the bytes of these records."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import zstandard
from msgspec.structs import replace

from rollq import ApiRequest, CorruptRecord, Job, Sampling
from rollq.episodes.matching import MatchedCall
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result
from rollq_schemas.episodes import EpisodeSettings, LogEntry, checksum
from rollq_schemas.jobs import Turn
from rollq_schemas.results import Join, Mark
from tests.support import samples

FIXTURES = Path(__file__).parents[1] / "fixtures" / "episodes1"
JOB = Job(
    id="e:1", sampling=Sampling(max_tokens=9), session="e", request=ApiRequest("/v1/responses", {"input": []}),
    turn=Turn(after=("e:0", "ab"), same_preamble=True, echoes=True, made_by=[(1, "cd")]),
)  # fmt: skip
JOIN = Join(after=("e:0", "ab"), shared=5, omitted=5, in_job=True, checksum="ef", mark=Mark(1, "01", 2), rewritten="so")
# The record says `constrained` only of the whole result, which stands for all its tokens.
ROLLOUTS = [replace(one, constrained=np.ones(one.token_count, bool)) for one in samples.RESULT.rollouts]
RESULT = replace(samples.RESULT, rollouts=ROLLOUTS, sampling=samples.SAMPLING, constrained=True, join=JOIN)
SETTINGS = EpisodeSettings(
    sampling=samples.SAMPLING, job_fields={"tag": "t"}, max_turns=3, max_tokens=4, task="ab", has_trainer=True,
    is_secret=True, is_session=True,
)  # fmt: skip
BODY = {"messages": [{"role": "user", "content": "é"}], "tools": [{"type": "function"}], "top_p": 0.5}


def stored(name):
    return (FIXTURES / name).read_bytes()


def test_a_turns_job_and_result_and_an_episodes_settings_decode():
    assert decode_job(stored("turn.job")) == JOB and encode_job(JOB).payload == stored("turn.job")
    assert decode_result(stored("turn.result")) == RESULT
    assert msgspec.json.decode(stored("settings.json"), type=EpisodeSettings) == SETTINGS
    with pytest.raises(CorruptRecord):
        decode_result(stored("turn.result").replace(zstandard.FRAME_HEADER, b"junk"))


def test_a_recorded_call_keeps_its_digests_or_no_restore_would_find_it():
    entry = msgspec.json.decode(stored("entry.json"), type=LogEntry)
    found = MatchedCall("/v1/chat/completions", BODY, [], None)
    assert (entry.call, entry.messages, entry.preamble) == (found.call, found.messages, found.preamble)
    assert entry.checksum == checksum(RESULT.prompt_ids)
    reply = {"role": "assistant", "content": "a", "reasoning": "b"}
    following = MatchedCall("/v1/chat/completions", BODY | {"messages": [*BODY["messages"], reply]}, [entry], None)
    assert (following.base, following.edit) == (entry, None)
