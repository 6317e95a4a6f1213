"""A checkpoint goes to a real S3 server in shards, and each shard in parts that travel side by side."""

import threading

import pytest
import torch

from rollq import RollqError
from rollq.weights import export, saving, served, uploading
from rollq_schemas.blobs import filesystem
from rollq_schemas.weights import checksum_of
from tests.support.models import make_model
from tests.support.stores import BUCKET, S3Server
from tests.support.training import assert_same_bits, read_checkpoint

CONFIG = {"config": {"model_type": "any"}, "wait": False}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def before_a_part(s3, monkeypatch):
    def install(before):
        def call(method, *more, **options):
            if method == "upload_part":
                before(options["PartNumber"])
            return plain(method, *more, **options)

        system, _ = filesystem(f"s3://{BUCKET}")
        plain = system.call_s3
        monkeypatch.setattr(system, "call_s3", call)

    return install


@pytest.mark.parametrize("form", ["model", "pairs"])
async def test_a_whole_checkpoint_is_written_in_shards(client, tmp_path, monkeypatch, form):
    for module in (export, served):
        monkeypatch.setattr(module, "SHARD_BYTES", 500_000)
    model = make_model("moe", 0)
    weights, options = (model, {}) if form == "model" else (model.state_dict(), {"config": model.config})
    await client.publish_model(weights, tmp_path, wait=False, **options)
    (folder,) = tmp_path.iterdir()
    assert len(list(folder.glob("*.safetensors"))) > 4
    assert_same_bits(type(model).from_pretrained(folder).state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("last", [0, 1000], ids=["whole parts", "a short part"])
async def test_the_parts_of_a_file_travel_side_by_side(client, s3, queue, tmp_path, before_a_part, last):
    together = threading.Barrier(2, timeout=30)
    before_a_part(lambda number: number in (2, 3) and together.wait())
    # The file's header takes 112 bytes.
    tensors = {"a": torch.randint(256, (3 * uploading.BLOCK_BYTES - 112 + last,), dtype=torch.uint8)}
    await client.publish_model(tensors, f"s3://{BUCKET}/{queue}", **CONFIG)
    weights = (await client._queue.control.read()).weights
    s3.files.get(f"{weights.source}/", str(tmp_path), recursive=True)
    assert (tmp_path / "model.safetensors").stat().st_size == 3 * uploading.BLOCK_BYTES + last
    assert_same_bits(read_checkpoint(tmp_path), tensors)
    assert checksum_of(tmp_path) == weights.checksum


@pytest.mark.slow
async def test_a_slow_link_gets_one_part_at_a_time(client, s3, queue, before_a_part, monkeypatch):
    stored = []

    def count_the_stored(_):
        (upload,) = s3.files.list_multipart_uploads(BUCKET)
        listed = s3.files.call_s3("list_parts", Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])
        stored.append(len(listed.get("Parts", ())))

    before_a_part(count_the_stored)
    monkeypatch.setattr(uploading, "_QUICK_SECONDS", 0)
    await client.publish_model({"a": torch.ones(uploading.BLOCK_BYTES)}, f"s3://{BUCKET}/{queue}", **CONFIG)
    assert stored == [0, 1, 2, 3, 4]


@pytest.mark.slow
async def test_a_part_that_fails_leaves_nothing_in_the_store(client, s3, queue, before_a_part, monkeypatch):
    def failing(number):
        if number == 2:
            raise OSError("the link broke")

    before_a_part(failing)
    monkeypatch.setattr(saving, "_PAUSES", (0,))
    with pytest.raises(RollqError, match="the link broke"):
        await client.publish_model({"a": torch.ones(uploading.BLOCK_BYTES)}, f"s3://{BUCKET}/{queue}", **CONFIG)
    assert not any("v1-" in name for name in s3.names(queue)) and not s3.files.list_multipart_uploads(BUCKET)
