"""Stored jobs and results with images, as the first release that had them wrote them."""

from pathlib import Path

from rollq import Job, Result
from rollq_schemas.codec.images import image_digest, name_of
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result
from rollq_schemas.results import NO_TOKENS, Join

FIXTURES = Path(__file__).parents[1] / "fixtures" / "images1"
FILES, OPTIONS = [b"GIF8a", b"GIF8b", b"GIF8a"], {"max_pixels": 9}
JOB = Job(id="a", prompt=[1], images=FILES, mm_processor_kwargs=OPTIONS)
RESULT = Result(
    id="a", status="done", prompt_ids=NO_TOKENS, images=FILES, mm_processor_kwargs=OPTIONS, other_media=["audio"],
    join=Join(images=["1181d8aa0f70f965"]),
)  # fmt: skip


def test_a_job_and_a_result_with_images_decode():
    job = (FIXTURES / "tokens.job").read_bytes()
    assert encode_job(JOB).payload == job and decode_job(job).images == FILES
    assert decode_result((FIXTURES / "images.result").read_bytes()) == RESULT


def test_the_names_by_which_stored_turns_find_their_images_stay():
    assert [image_digest(FILES[0])] == RESULT.join.images and name_of("GIF8a") == "rollq-image:1181d8aa0f70f965"
