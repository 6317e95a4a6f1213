"""A row's images, from the columns in which verl, EasyR1, LLaVA and the `datasets` library keep them."""

import re
from pathlib import Path
from typing import Any

from rollq.bulk.records import Columns, structured
from rollq_schemas.codec.images import IMAGE_MARK, is_image

_IMAGE_COLUMNS = ("images", "image", "image_url")
_URL = re.compile(r"data:|\w+://")
_NAMED_FOR_IMAGES = re.compile(r"(?<![a-z])(image|img|picture|screenshot)")
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif)(\?\S*)?['\]]*$", re.IGNORECASE)


def images_of(columns: Columns, prompt: Any) -> list[Any] | None:
    """None stands for a data set without images, where `<image>` is text. Raises `ValueError` or `FileError`."""
    cells = {key: structured(key, columns.get(key)) for key in _IMAGE_COLUMNS if key in columns.names}
    if len(filled := [cell for cell in cells.values() if cell]) > 1:
        raise ValueError(f"it has images in more than one of the columns {', '.join(cells)}; keep one")
    has_mark = IMAGE_MARK in str(prompt)
    for key, (name, *_) in columns.names.items():
        # Any two of these signs show that a column's text names the row's images.
        signs = _NAMED_FOR_IMAGES.search(key), _IMAGE_FILE.search(str(columns.rest[name])[-200:]), has_mark
        may_name_images = not cells and sum(map(bool, signs)) > 1
        if key not in cells and (may_name_images or _holds_files(columns.rest[name])):
            raise columns.refusal(key, "has images that the model would not see", "put them all in a column `images`")
    for key, cell in cells.items():
        # The names of files come back in the row's meta, and the files themselves do not.
        if not cell or _holds_files(cell):
            columns.take(key)
    return [_located(image) for cell in filled for image in _listed(cell)] if cells else None


def _listed(cell: Any) -> list[Any]:
    # Arrow's older `Sequence` turns a list of objects into an object of lists.
    if isinstance(cell, dict) and all(isinstance(values, list) for values in cell.values()):
        return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return cell if isinstance(cell, list) else [cell]


def _holds_files(cell: Any) -> bool:
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"} or any(map(_holds_files, map(cell.get, ("bytes", "image", "url"))))
    if isinstance(cell, list):
        return any(map(_holds_files, cell[:1]))
    return cell.startswith("data:image/") if isinstance(cell, str) else is_image(cell)


def _located(image: Any) -> Any:
    """In a data set, text that is no URL names a file."""
    if isinstance(image, dict):
        return image | {name: _located(image[name]) for name in ("path", "image") if name in image}
    return Path(image) if isinstance(image, str) and not _URL.match(image) else image
