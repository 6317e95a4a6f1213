"""What the gateway's features store stays readable. The samples are never made anew."""

from pathlib import Path

import msgspec
import pytest

from rollq import ApiRequest, InvalidJob, Job, Sampling
from rollq_schemas.codec.checkpoints import decode_checkpoint
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.control import GatewayState, TransferCall, parse_control

FIXTURES = Path(__file__).parents[1] / "fixtures" / "gateway1"
WIDE = {"maximum": 10**20, "minimum": [-(2**63) - 1, -(2**63), 2**64 - 1, True]}


def test_the_samples_decode():
    job = decode_job((FIXTURES / "wide.job").read_bytes())
    assert (job.tools, job.cache_salt) == ([WIDE], "tenant")
    ((place, tail),) = decode_checkpoint((FIXTURES / "api.checkpoint").read_bytes())
    assert (place.prompt, place.steps, tail.token_ids.tolist()) == ("0123456789abcdef", [1, 3], [7, 8, 9])
    control = parse_control(msgspec.json.decode((FIXTURES / "control.json").read_bytes()))
    assert control.gateway == GatewayState(
        group=["a"], keep_cache=True, labels={"ab" * 6: "7"}, retired={"old": "cd" * 6}
    )
    assert control.weights.transfer.is_native
    assert msgspec.json.decode((FIXTURES / "call.json").read_bytes(), type=TransferCall).info == {"names": []}


def test_a_record_of_the_earlier_send_weights_parses():
    transfer = '{"host":"10.0.0.1","port":29500,"members":["a"],"timeout":600.0}'
    weights = f'{{"version":1,"weights_id":"abababababab","lineage":"abababababab","transfer":{transfer}}}'
    assert parse_control({"weights": weights}).weights.transfer.members == ["a"]


def test_integers_of_any_width_pass_wherever_a_job_holds_json():
    chat = [{"role": "user", "content": "hi", "extra": WIDE}]
    for fields in (
        {"prompt": chat, "chat_template_kwargs": WIDE},
        {"request": ApiRequest("/v1/chat/completions", WIDE)},
    ):
        job = Job(**fields)
        assert decode_job(encode_job(job).payload) == job
    with pytest.raises(InvalidJob):
        encode_job(Job(prompt=[1], sampling=Sampling(seed=10**20)))
