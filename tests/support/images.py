"""Pictures for tests, the parts of messages that hold them, and a tiny vision model's processor."""

import base64
import io
import json

import numpy as np
import transformers
from PIL import Image


def picture(seed, size=(84, 84)):
    """Noise, so that no two are alike and none compresses."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def url_of(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(file):
    return {"type": "image_url", "image_url": {"url": url_of(file)}}


def asking(*parts, role="user"):
    """A message of text, of image files and of ready parts."""
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return {"role": role, "content": [image_part(one) if isinstance(one, bytes) else one for one in content]}


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def processor_of(folder):
    """Qwen's processor of videos needs torchvision, which only the tests' workers have, so it is left out."""
    named = getattr(transformers, json.loads((folder / "preprocessor_config.json").read_text())["processor_class"])
    without_video = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
    return type(named.__name__, (named,), without_video).from_pretrained(folder)
