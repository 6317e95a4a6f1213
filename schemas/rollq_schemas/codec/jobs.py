"""Checking, encoding and decoding jobs. Token ids travel as little-endian int32 bytes."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Set
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict, astuple, replace

from rollq_schemas import limits
from rollq_schemas.codec.envelope import Buffer, encode, seal, unseal
from rollq_schemas.codec.images import file_of, with_image_urls
from rollq_schemas.codec.prompts import PromptKeys, prompt_keys
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import ApiRequest, Job, Sampling, sample_count
from rollq_schemas.text import is_printable, printable

# MessagePack's own integers end at 64 bits and JSON's do not, so a wider one is this extension, in decimal.
_WIDE_INTEGER = 1


def _from_extension(code: int, data: memoryview) -> object:
    return int(bytes(data)) if code == _WIDE_INTEGER else msgspec.msgpack.Ext(code, bytes(data))


_decode_job = msgspec.msgpack.Decoder(Job, ext_hook=_from_extension).decode
_decode_sampling = msgspec.msgpack.Decoder(Sampling).decode
_DEFAULT_SAMPLING = asdict(Sampling())
# A template would mark the place of such a part, and the model would never get what it holds.
_MEDIA = re.compile("image|video|audio|file|embeds")
# These methods turn the containers of pyarrow, polars, numpy, pandas and torch into plain Python values.
_CONVERSIONS = ("as_py", "to_pylist", "to_dicts", "to_list", "tolist")
_CHAT_FIELDS = ("tools", "chat_template", "chat_template_kwargs")


class EncodedJob(NamedTuple):
    job: Job
    payload: bytes
    digest: str
    """A hash that is equal for jobs of equal content."""
    settings: str
    """The sampling settings as JSON, for people who look at the job's hash."""
    keys: PromptKeys
    abortable: bool = False
    """Whether its reader takes an answer that was cut short, as a client of vLLM's server does."""


def encode_job(job: Job) -> EncodedJob:
    """Raises `InvalidJob` for a job that a worker would refuse whatever its model."""
    if not isinstance(job, Job):
        raise InvalidJob(f"expected a Job, got {type(job).__name__}; wrap a prompt as Job(prompt=...)")
    try:
        packed = _pack_images(replace(job, prompt=_pack_prompt(job.prompt)))
        if job.tools is not None or job.chat_template_kwargs is not None:
            packed = replace(packed, tools=plain_tools(job.tools), chat_template_kwargs=plain(job.chat_template_kwargs))
        # A pass through the typed decoder is the type check.
        checked = _decode_job(_with_any_integers(encode, packed))
        _check(checked)
        sampling, settings = _canonical_sampling(encode(checked.sampling))
        checked = replace(checked, sampling=sampling)
        # The hint only orders a submit. Leaving it out keeps the digest, so a job with a new hint is still known.
        payload = _with_any_integers(partial(seal, "job"), replace(checked, expected_tokens=None))
        _check_size(len(payload))
    except RecursionError:
        raise InvalidJob(f"job {_label(job)}: it nests deeper than {limits.MAX_NESTING} levels") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError) as error:
        raise InvalidJob(f"job {_label(job)}: {printable(str(error))}") from None
    return EncodedJob(checked, payload, hashlib.sha256(payload).hexdigest()[:32], settings, prompt_keys(checked))


def decode_job(payload: Buffer) -> Job:
    """The job, checked as at submit. Token ids come back as an array."""
    return unseal("job", payload, _unpack)


def check_name(what: str, name: object) -> None:
    """Ids, tags, sessions, adapters and groups become parts of keys and of log lines."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"{what} must be a non-empty string, not {printable(repr(name), 60)}")
    if not is_printable(name):
        raise ValueError(f"{what} contains a control character; use printable text")
    if len(name.encode()) > limits.MAX_NAME_BYTES:
        raise ValueError(f"{what} is longer than {limits.MAX_NAME_BYTES} bytes; shorten or hash it")


def plain(value: Any) -> Any:
    """Turn a library's containers into lists and dicts. Unknown types stay, for the encoder to refuse."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if not ("role" in value and is_missing(item))}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "model_dump"):
        return plain(value.model_dump(exclude_unset=True))
    if hasattr(value, "iterrows"):
        return [plain(row.to_dict()) for _, row in value.iterrows()]
    if hasattr(value, "iloc") and "role" in value.index:
        return plain(value.to_dict())
    for conversion in _CONVERSIONS:
        if hasattr(value, conversion):
            return plain(getattr(value, conversion)())
    return [plain(item) for item in value] if isinstance(value, Collection) and not isinstance(value, Set) else value


def is_missing(field: Any) -> bool:
    """pandas fills in a field that only other messages have, and a template would print that as `nan`."""
    return (isinstance(field, float) and math.isnan(field)) or type(field).__name__ in ("NAType", "NaTType")


def plain_tools(tools: Any) -> Any:
    """As for `apply_chat_template`, a tool may be a function with type hints and a docstring."""
    tools = plain(tools)
    if not isinstance(tools, list) or not any(map(inspect.isroutine, tools)):
        return tools
    from transformers.utils import get_json_schema

    return [get_json_schema(tool) if inspect.isroutine(tool) else tool for tool in tools]


def _with_any_integers(encoder: Callable[[Job], bytes], job: Job) -> bytes:
    try:
        return encoder(job)
    except OverflowError:
        fields = {name: _widened(getattr(job, name)) for name in ("prompt", "tools", "chat_template_kwargs")}
        request = job.request and replace(job.request, body=_widened(job.request.body))
        return encoder(replace(job, request=request, **fields))


def _widened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _widened(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    is_wide = isinstance(value, int) and not -(2**63) <= value < 2**64
    return msgspec.msgpack.Ext(_WIDE_INTEGER, str(value).encode()) if is_wide else value


def _label(job: Job) -> str:
    return printable(repr(job.id), 80)


def _unpack(body: msgspec.Raw) -> Job:
    _check_size(len(body))
    job = _decode_job(body)
    _check(job)
    if isinstance(job.prompt, bytes):
        return replace(job, prompt=np.frombuffer(job.prompt, "<i4"))
    return job


def _pack_prompt(prompt: Any) -> object:
    prompt = prompt.as_py() if hasattr(prompt, "as_py") else prompt
    if prompt is None or isinstance(prompt, str):
        return prompt
    if isinstance(prompt, bytes | bytearray | Mapping) or not hasattr(prompt, "__len__"):
        raise ValueError(f"prompt must be token ids, text or a list of chat messages, not {type(prompt).__name__}")
    if len(prompt) == 0:
        return b""
    is_numeric = isinstance(prompt, np.ndarray) and prompt.dtype != object
    if not is_numeric and not (isinstance(prompt, list | tuple | range) and isinstance(prompt[0], int | np.integer)):
        prompt = plain(prompt)
    if isinstance(prompt, list):
        if isinstance(prompt[0], dict):
            return prompt
        if isinstance(prompt[0], str):
            raise ValueError("prompt is a list of strings; make one job of each, or use chat messages")
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"prompt must be a flat list of integer ids, not {ids.dtype} of shape {ids.shape}")
    packed = ids.astype("<i4", copy=False)
    if ids.dtype != packed.dtype and not np.array_equal(ids, packed):
        raise ValueError(f"prompt has a token id outside 0 to {limits.MAX_INT32:,}")
    return packed.tobytes()


def _pack_images(job: Job) -> Job:
    """A chat holds its images in its messages, and token ids have theirs beside them."""
    if job.images is None and not isinstance(job.prompt, list):
        return job
    if not isinstance(images := plain(job.images), list | None):
        raise ValueError("images must be a list")
    if isinstance(job.prompt, list):
        return replace(job, prompt=with_image_urls(job.prompt, images), images=None)
    return replace(job, images=list(map(file_of, images or ())) or None)


def _check(job: Job) -> None:
    check_name("id", job.id)
    for what, name in (("adapter", job.adapter), ("session", job.session), ("tag", job.tag)):
        if name is not None:
            check_name(what, name)
    if job.request is None:
        # A turn may follow the one before with nothing between them.
        if not (job.turn and job.turn.after and job.prompt == b""):
            _check_prompt(job.prompt)
        _check_rollout_options(job)
        _check_images(job)
    else:
        _check_request(job, job.request)
    _check_sampling(job.sampling)
    if job.turn is not None and job.turn.after is not None and sample_count(job) != 1:
        raise ValueError("a turn that goes on from another has one sample")
    if job.min_version is not None and job.max_version is not None and job.min_version > job.max_version:
        raise ValueError(f"min_version {job.min_version} is above max_version {job.max_version}")
    if job.meta is not None:
        _check_nesting("meta", job.meta)


def _check_rollout_options(job: Job) -> None:
    if (job.best_of, job.tools, job.chat_template, job.chat_template_kwargs, job.kv_transfer_params) == (None,) * 5:
        return
    for name in _CHAT_FIELDS:
        if getattr(job, name) is not None and not isinstance(job.prompt, list):
            raise ValueError(f"{name} needs a prompt of chat messages")
    for name in ("tools", "chat_template_kwargs", "kv_transfer_params"):
        if (value := getattr(job, name)) is not None:
            _check_nesting(name, value)
    if reserved := {"chat_template", "tokenize", "tools"}.intersection(job.chat_template_kwargs or ()):
        raise ValueError(f"chat_template_kwargs cannot set {reserved.pop()}; use the job's own fields")
    if job.best_of is not None and (job.best_of < job.n or job.stream):
        raise ValueError("best_of must be at least n, and cannot be streamed")


def _check_images(job: Job) -> None:
    if job.images and not (isinstance(job.prompt, bytes) and all(isinstance(file, bytes) for file in job.images)):
        raise ValueError("images need a prompt of chat messages or of token ids; make the text a user's message")
    if job.mm_processor_kwargs is not None:
        _check_nesting("mm_processor_kwargs", job.mm_processor_kwargs)


def _check_request(job: Job, request: ApiRequest) -> None:
    bare = Job(id="", sampling=job.sampling if job.turn and not job.turn.whole else Sampling())
    rollout_only = ("prompt", "sampling", "n", "best_of", "experts_start", "kv_transfer_params", "cache_salt")
    for name in (*rollout_only, "prompt_text", "scoring", "images", "mm_processor_kwargs", *_CHAT_FIELDS):
        if getattr(job, name) != getattr(bare, name):
            raise ValueError(f"a job with a request takes no {name}; the request's body says it all")
    if isinstance(request.body, dict):
        _check_nesting("request.body", request.body)
        msgspec.json.encode(request.body)
    elif not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise ValueError("request.body must be a dict, or a multipart form with its content-type in headers")


def _check_prompt(prompt: object) -> None:
    if not isinstance(prompt, bytes | str | list):
        raise ValueError("prompt must be token ids, text or a list of chat messages")
    if not prompt:
        raise ValueError("prompt is empty; give at least one token")
    if isinstance(prompt, bytes):
        ids = np.frombuffer(prompt, "<i4")
        if len(ids) > limits.MAX_PROMPT_TOKENS:
            raise ValueError(f"prompt has {len(ids):,} tokens, over the limit of {limits.MAX_PROMPT_TOKENS:,}")
        # For a short array, `argmin` costs a quarter of `min`.
        if (lowest := ids.item(ids.argmin())) < 0:
            raise ValueError(f"prompt has the negative token id {lowest}; remove padding and label masks")
    elif isinstance(prompt, list):
        _check_nesting("prompt", prompt)
        for index, message in enumerate(prompt):
            _check_message(f"prompt[{index}]", message)


def _check_message(where: str, message: object) -> None:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{where} must be a chat message, such as {{"role": "user", "content": "..."}}')
    content = message.get("content")
    # What a template makes of other fields, or of a tool's structured answer, is the template's affair.
    is_empty = all(value is None for name, value in message.items() if name != "role")
    if is_empty or (isinstance(content, list) and not all(map(_is_part, content))):
        raise ValueError(f"{where} needs a content of text, or of text and images; audio and video need an API request")


def _is_part(part: object) -> bool:
    # Whether an image's URL may be fetched is for the worker's operator to say.
    match part:
        case {"type": "image_url", "image_url": {"url": str()}, **rest}:
            return all(value is None for value in rest.values())
        case {"type": "text", "text": text, **rest}:
            return isinstance(text, str) and not any(
                rest[name] is not None for name in rest if _MEDIA.search(str(name))
            )
        case {"type": str(kind)}:
            return kind != "text" and not _MEDIA.search(kind)
        case {**fields}:
            return not any(_MEDIA.search(str(name)) for name in fields)
    return True


def _check_sampling(sampling: Sampling) -> None:
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise ValueError(f"min_tokens {sampling.min_tokens} is above max_tokens {sampling.max_tokens}")
    if sampling.allowed_token_ids and set(sampling.allowed_token_ids) <= set(sampling.blocked_token_ids or ()):
        raise ValueError("blocked_token_ids covers all of allowed_token_ids, so nothing can be sampled")
    if (structured := sampling.structured_outputs) is not None:
        if sum(value is not None for value in astuple(structured)) != 1:
            raise ValueError("structured_outputs takes exactly one of json, regex, choice and grammar")
        _check_nesting("structured_outputs.json", structured.json)


def _check_nesting(what: str, value: object) -> None:
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"{what} nests deeper than {limits.MAX_NESTING} levels; flatten it")


def _check_size(size: int) -> None:
    if size > limits.MAX_JOB_BYTES:
        raise ValueError(f"it is {size:,} bytes, over the limit of 64 MiB")


@lru_cache(maxsize=64)
def _canonical_sampling(encoded: bytes) -> tuple[Sampling, str]:
    """Drop spelled-out defaults, so that equal settings have equal bytes."""
    given = asdict(_decode_sampling(encoded))
    sampling = Sampling(**{name: value for name, value in given.items() if value != _DEFAULT_SAMPLING[name]})
    return sampling, msgspec.json.encode(sampling).decode()
