"""Every spelling of an image, in a job or in a data set, gives the same job."""

import base64
import io
import json

import datasets
import numpy as np
import pandas
import pytest
from PIL import Image

from rollq import InvalidJob, Job
from rollq.bulk import FileError
from rollq.bulk.prompts import make_job
from rollq.bulk.reading import read_records
from rollq.bulk.records import ReadOptions
from rollq_schemas.codec.images import files_in, with_image_urls
from rollq_schemas.codec.jobs import decode_job, encode_job
from tests.support.agents import user
from tests.support.images import asking, file_of, picture, pixels, url_of

FILE, OTHER = file_of(picture(0)), file_of(picture(1))
URL, DATA = url_of(FILE), base64.b64encode(FILE).decode()
DEEP = Image.new("I;16", (4, 4), 30_000)


def sent(prompt, **fields):
    return decode_job(encode_job(Job(prompt=prompt, **fields)).payload)


def jobs_of(rows, **options):
    options = ReadOptions(**options)
    return [encode_job(make_job(row, 1, Job(prompt="-"), options)).job for row in read_records(rows, options)]


def test_every_spelling_of_an_image_is_the_same_part(tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    parts = [
        *({"type": "image_url", "image_url": one} for one in (URL, FILE, {"url": URL}, {"url": bytearray(FILE)})),
        *({"type": "image", "image": one, "text": None} for one in (URL, FILE, path, {"bytes": FILE, "path": "a.png"})),
        *({"type": "image", name: one} for name, one in {"url": URL, "path": path, "base64": DATA}.items()),
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"image_url": URL, "uuid": "a"},
        *(FILE, URL, path),
    ]
    for part in parts:
        assert sent([{"role": "user", "content": [part]}]).prompt == [asking(FILE)]
    assert sent([1, 2], images=[FILE, URL, path]).images == [FILE] * 3


def test_a_pil_image_keeps_its_pixels_and_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    photo, sideways = (Image.open(io.BytesIO(file_of(picture(0, (8, 4)), "JPEG", **o))) for o in ({}, {"exif": exif}))
    parts = [{"type": "image_pil", "image_pil": photo}, {"image_pil": sideways}, photo.convert("CMYK")]
    expected = [photo, np.rot90(photo, -1), photo.convert("CMYK").convert("RGB")]
    for file, image in zip(files_in(sent([asking(*parts)]).prompt), expected, strict=True):
        assert np.array_equal(pixels(file), image)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([user("a<image>b<image>")], [asking("a", FILE, "b", OTHER)]),
        ([asking({"type": "image"}), user("<image>?")], [asking(FILE), asking(OTHER, "?")]),
        (
            [{"role": "system", "content": "a"}, user("b")],
            [{"role": "system", "content": "a"}, asking(FILE, OTHER, "b")],
        ),
    ],
)
def test_a_jobs_images_go_to_the_marks_of_its_chat(prompt, expected):
    job = sent(prompt, images=[FILE, OTHER])
    assert (job.prompt, job.images) == (expected, None)


@pytest.mark.parametrize(
    ("prompt", "images", "words"),
    [
        ([user("<image>")], [FILE, FILE], "2 images, and its chat has 1 places"),
        ([user("<image><image>")], [FILE], "1 images, and its chat has 2 places"),
        ([asking(FILE)], [OTHER], "has 0 places"),
        ([asking({"type": "image"})], None, "exactly one image"),
        ([asking({"type": "image", "image": FILE, "max_pixels": 9})], None, "takes no 'max_pixels'"),
        ([asking({"type": "image", "path": __file__})], None, "is no URL; give a file as Path"),
        ([asking({"type": "image", "image": np.zeros((2, 2))})], None, "not list"),
        ([asking({"type": "video", "video": URL})], None, "audio and video"),
        ("text", [FILE], "chat messages or of token ids"),
        ([1], [b"text"], "PNG, JPEG"),
        ([1], ["https://example.invalid/a.png"], "give its bytes"),
        ([1], FILE, "must be a list"),
        ([1], [DEEP], "scale it to 8 bits"),
        ([1], [file_of(DEEP)], "scale it to 8 bits"),
    ],
)
def test_an_image_that_the_model_would_not_get_is_refused(prompt, images, words):
    with pytest.raises(InvalidJob, match=words):
        sent(prompt, images=images)


def test_the_images_of_a_data_set_reach_its_chats_in_every_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(FILE)
    cell, text, image = {"bytes": FILE, "path": "gone.png"}, "<image>Who?", datasets.Image()
    pandas.DataFrame([{"prompt": [user(text)], "images": [cell], "gold": 1}]).to_parquet("verl.parquet")
    listed = datasets.Dataset.from_list([{"prompt": text, "images": [cell], "gold": 1}])
    listed.cast_column("images", datasets.List(image)).to_parquet("easyr1.parquet")
    single = datasets.Dataset.from_list([{"prompt": "Who?", "image": "a.png", "gold": 1}]).cast_column("image", image)
    single.save_to_disk("saved")
    inline = [{"prompt": [asking({"type": "image", "image": cell}, "Who?")], "gold": 1}]
    pandas.DataFrame(inline).to_parquet("inline.parquet")
    for rows in ("verl.parquet", "easyr1.parquet", "saved", "inline.parquet", single, [{**listed[0], "images": [URL]}]):
        assert [(job.prompt, job.meta) for job in jobs_of(rows)] == [([asking(FILE, "Who?")], {"gold": 1})]
    (decoded,) = jobs_of(single.to_iterable_dataset())
    assert np.array_equal(pixels(*files_in(decoded.prompt)), pixels(FILE))

    turns = [{"from": "human", "value": text}, {"from": "gpt", "value": "A cat."}]
    (tmp_path / "llava.jsonl").write_text(json.dumps({"conversations": turns, "image": "a.png"}))
    (job,) = jobs_of("llava.jsonl")
    assert (job.prompt, job.meta["image"]) == ([asking(FILE, "Who?")], "a.png")


@pytest.mark.parametrize("prompt", ["<image>Who?", [user("<image>Who?")]])
@pytest.mark.parametrize("images", [None, [], [FILE, FILE], ["gone.png"], [None], [{"bytes": None, "path": None}]])
def test_a_row_without_the_images_of_its_text_does_not_run(prompt, images):
    with pytest.raises(ValueError, match="image"):
        jobs_of([{"prompt": prompt, "images": images}])


def test_rows_without_images_stay_as_they_are():
    rows = [{"prompt": "Who?", "images": []}, {"prompt": "Explain SVG's <image>."}, {"prompt": [1], "image": FILE}]
    assert [(job.prompt, job.images) for job in jobs_of(rows)[:2]] == [(row["prompt"], None) for row in rows[:2]]
    assert jobs_of(rows)[2].images == [FILE]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>Who?", "file_name": "train/a.JPG"},
        {"prompt": [user("<image>Who?")], "url": "https://example.invalid/a.png?size=2"},
        {"prompt": "Who is this?", "image_paths": ["a.webp"]},
    ],
)
def test_a_column_that_names_images_under_another_name_is_refused(row):
    with pytest.raises(FileError, match="images that the model would not see"):
        jobs_of([row])


def test_a_tools_field_that_is_called_image_is_no_image():
    message = {"role": "tool", "content": [{"title": "web", "image": "nginx:1"}]}
    assert with_image_urls([message]) == [message]
