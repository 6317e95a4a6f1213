"""What the features for data sets store stays readable. The samples are never made anew."""

from pathlib import Path

from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.codec.results import decode_result

FIXTURES = Path(__file__).parents[1] / "fixtures" / "data_sets1"


def test_the_samples_decode():
    assert decode_job((FIXTURES / "prompt-text.job").read_bytes()).prompt_text is True
    result = decode_result((FIXTURES / "prompt-text.result").read_bytes())
    assert (result.prompt_text, result.prompt_ids.tolist()) == ("hi", [104, 105])
