"""Images in jobs: from any spelling to OpenAI's `image_url` parts or to plain files, and finding them in a request.

Only a `Path` is ever read from disk. Workers encode jobs too, and a name in a stored job must not reach their files.
"""

import base64
import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.text import describe, printable

IMAGE_MARK = "<image>"
"""Data sets put this in their text where an image belongs."""

_FORMATS = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)"
    rb"|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>....ftypavi[fs])",
    re.DOTALL,
)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_URLS = ("data:", "http://", "https://", "file://")
_NAME = "rollq-image:"
# The parts and the cells of OpenAI, vLLM, transformers, Anthropic and `datasets` hold an image under these names.
_PART_TYPES = ("image_url", "input_image", "image_pil", "image")
_HOLDERS = (*_PART_TYPES, "url", "source", "bytes", "base64", "data", "path")
_LABELS = ("type", "detail", "media_type", "cache_control", "uuid")
_PNG_MODES = ("RGB", "RGBA", "L", "LA", "P", "1")
_DEEP_GREY_PNG = b"\x10\x00"
_TOO_DEEP = "a grey image with more than 8 bits a pixel would be shown as nearly all white; scale it to 8 bits"


def image_digest(file: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(file)


def is_image(value: Any) -> bool:
    """Whether it is a PIL image or the bytes of an image file."""
    return bool(_FORMATS.match(value)) if isinstance(value, bytes) else hasattr(value, "getbands")


def as_png(image: Any) -> bytes:
    """A PIL image's pixels as they are. Saving it in its own format could lose some of them."""
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def file_of(image: Any) -> bytes:
    """Raises `ValueError`."""
    if isinstance(source := _source(image), bytes):
        return source
    if not (prefix := _DATA_URL.match(source)):
        raise ValueError("beside token ids an image cannot be a URL to fetch; give its bytes")
    return base64.b64decode(source[prefix.end() :], validate=True)


def with_swapped_files(value: Any, swap: Callable[[str], str]) -> Any:
    """A request in any dialect, with `swap` applied to each text that holds a file as base64, or is a `name_of` one."""
    match value:
        case {"type": "base64", "data": str(data)}:
            return value | {"data": swap(data)}
        case dict():
            return {name: with_swapped_files(item, swap) for name, item in value.items()}
        case [dict() | list(), *_]:
            return [with_swapped_files(item, swap) for item in value]
    return swap(value) if isinstance(value, str) and (_DATA_URL.match(value) or value.startswith(_NAME)) else value


def name_of(text: str) -> str:
    """What a turn's job has in the place of a file that an earlier turn's job holds."""
    return _NAME + image_digest(text.encode(errors="replace"))


def texts_in(value: Any) -> list[str]:
    """The files of a request, in order, as it spells them."""
    found: list[str] = []

    def note(text: str) -> str:
        found.extend(() if text.startswith(_NAME) else [text])
        return text

    with_swapped_files(value, note)
    return found


def files_in(value: Any) -> Iterator[bytes]:
    for text in texts_in(value):
        with contextlib.suppress(ValueError):
            yield base64.b64decode(text.rpartition(",")[2])


def with_image_urls(messages: list[Any], images: list[Any] | None = None) -> list[Any]:
    """Each image becomes an `image_url` part. Raises `ValueError`.

    `images` go to the chat's marks, which are `<image>` in its text and image parts that hold none. If it has neither
    marks nor images, they go before the user's first words.
    """
    if images is None:
        return [one | {"content": list(map(_as_part, parts))} if (parts := _parts(one)) else one for one in messages]
    contents = [[piece for part in _parts(one, with_text=True) for piece in _split(part)] for one in messages]
    found = [part for content in contents for part in content if _is_image_part(part)]
    users = [content for content, one in zip(contents, messages, strict=True) if content and one.get("role") == "user"]
    if users and not found:
        users[0][:0] = found = [{"type": "image"} for _ in images]
    if (marks := sum(map(_is_mark, found))) != len(images):
        raise ValueError(f"it has {len(images)} images, and its chat has {marks} places for them, such as {IMAGE_MARK}")
    given = (_as_part({"image": image}) for image in images)
    return [
        message | {"content": [next(given) if _is_mark(part) else _as_part(part) for part in content]}
        if any(map(_is_image_part, content))
        else message
        for message, content in zip(messages, contents, strict=True)
    ]


def _parts(message: Any, *, with_text: bool = False) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, str) and with_text:
        return [{"type": "text", "text": content}]
    return list(content) if isinstance(content, list | tuple) else []


def _split(part: Any) -> Iterator[Any]:
    if not (isinstance(part, dict) and isinstance(part.get("text"), str) and IMAGE_MARK in part["text"]):
        yield part
        return
    for piece in filter(None, re.split(f"({IMAGE_MARK})", part["text"])):
        yield {"type": "image"} if piece == IMAGE_MARK else part | {"text": piece}


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return part.startswith("data:image/") if isinstance(part, str) else is_image(part) or isinstance(part, Path)
    if part.get("type") is None:
        # A tool's output may have such a field too, as in {"image": "nginx:1"}.
        held = [part[name] for name in _PART_TYPES if part.get(name) is not None]
        has_more = not part.keys() <= {*_HOLDERS, *_LABELS}
        return any(not (has_more and isinstance(one, str)) or one.startswith(_URLS) for one in held)
    return part["type"] in _PART_TYPES


def _is_mark(part: Any) -> bool:
    return isinstance(part, dict) and _is_image_part(part) and all(part.get(name) is None for name in _HOLDERS)


def _as_part(part: Any) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": str()}}:
            return part
    if not _is_image_part(part):
        return part
    if isinstance(source := _source(part), bytes):
        format = found.lastgroup if (found := _FORMATS.match(source)) else None
        source = f"data:image/{format};base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


def _source(image: Any) -> bytes | str:
    """Its file, or its URL."""
    if isinstance(image, dict):
        return _source(_held_by(image))
    if isinstance(image, str):
        if not image.startswith(_URLS):
            raise ValueError(f"the image {printable(repr(image), 60)} is no URL; give a file as Path(...) or as bytes")
        return image
    try:
        if isinstance(image, os.PathLike):
            if not (path := Path(image)).is_file() or path.stat().st_size > MAX_JOB_BYTES:
                raise ValueError(f"the image {printable(str(path.absolute()))} is no file of at most 64 MiB")
            image = path.read_bytes()
        elif is_image(image) and not isinstance(image, bytes):
            from PIL import ImageOps

            if image.mode.startswith(("I", "F")):
                raise ValueError(_TOO_DEEP)
            image = as_png(ImageOps.exif_transpose(image))
    except OSError as error:
        raise ValueError(f"an image cannot be read: {describe(error)}") from None
    if not isinstance(image, bytes):
        raise ValueError(f"an image must be a PIL image, a file's bytes, a Path or a URL, not {type(image).__name__}")
    if not is_image(image):
        raise ValueError("an image's bytes must be a PNG, JPEG, GIF, WebP, BMP, TIFF or AVIF file")
    if image.startswith(_DEEP_GREY_PNG, 24) and image.startswith(b"\x89PNG"):
        raise ValueError(_TOO_DEEP)
    return image


def _held_by(holder: dict[str, Any]) -> Any:
    given = {name: value for name, value in holder.items() if value is not None and name not in _LABELS}
    if unknown := given.keys() - _HOLDERS:
        raise ValueError(f"an image takes no {printable(repr(unknown.pop()), 40)}; resize it, or set up the processor")
    # `datasets` keeps a file's name beside its bytes.
    if len(given) > 1:
        given.pop("path", None)
    if len(given) != 1:
        raise ValueError("an image part must hold exactly one image; put it there, or give the job `images`")
    ((name, image),) = given.items()
    return base64.b64decode(image, validate=True) if name in ("base64", "data") and isinstance(image, str) else image
