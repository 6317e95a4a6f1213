"""From a record's columns to a job.

A column that says how the row is sampled is used or refused, never ignored, and comes back in the row's meta too.
A line of an OpenAI Batch file becomes an API job.
"""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.bulk import FileError
from rollq.bulk.chats import CHAT_COLUMNS, chat_fields, settings_without_padding
from rollq.bulk.images import images_of
from rollq.bulk.records import Columns, ReadOptions, Record, is_blank, structured
from rollq.bulk.rows import BATCH_MARK
from rollq_schemas.codec.images import IMAGE_MARK
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import ApiRequest, Job, Sampling

_LIST_COLUMNS = ("prompt_token_ids", "messages", "conversations", "conversation")
# A list of objects that name a speaker and what was said. It need not be whole, since a spreadsheet cuts long cells.
_CHAT_TEXT = re.compile(
    r"""\s*\[\s*'?\{\s*(?=["']\w+["']\s*:)"""
    r"""(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value|text|parts)["']\s*:)""",
    re.DOTALL,
)
_WORDS_AFTER_A_LIST = re.compile(r"\}\s*+\]\s++\w[^\]]*+\Z")

_GROUPS = ("sampling", "sampling_params", "generation_config", "generation_kwargs", "gen_kwargs")
_LIST_OF_TEXT = re.compile(r"""\[\s*(["'].*["']\s*)?\]\Z""", re.DOTALL)
_COUNTS = ("n", "best_of")
# These are the names that OpenAI, Anthropic, transformers and older releases of vLLM use.
_OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "top_logprobs": "logprobs",
}
_SINGLES = {
    **{name: name for name in (*Sampling.__struct_fields__, *_COUNTS)},
    **_OTHER_NAMES,
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "structured_outputs"),
    "response_format": "structured_outputs",
}
_AS_REQUESTS = "write the rows as an OpenAI Batch file, whose requests can have it"
_REMEDIES = {
    **dict.fromkeys(("tool_choice", "parallel_tool_calls", "function_call", "extra_body"), _AS_REQUESTS),
    **dict.fromkeys(("truncate_prompt_tokens", "use_beam_search", "num_beams"), _AS_REQUESTS),
    **dict.fromkeys(("audio", "audios", "video", "videos", "length_penalty", "mm_processor_kwargs"), _AS_REQUESTS),
    "do_sample": "set `temperature` to 0 for greedy sampling",
    "functions": "call it `tools`",
    "history": "put the earlier turns in `messages`",
    "adapter": "run the rows of each adapter with --adapter",
}
# These values ask for what happens anyway.
_DEFAULTS = {
    "tool_choice": "auto",
    "parallel_tool_calls": "true",
    "do_sample": "true",
    "num_beams": "1",
    "history": "[]",
}


def job_template(
    sampling: Sampling | None, n: int, experts: bool | None, adapter: str | None, prompt_text: bool, priority: int
) -> Job:
    """What all jobs of a command share. It is checked here, so that a bad option is one error and not one a row."""
    job = Job(id="-", prompt="-", n=n, experts=experts, adapter=adapter, prompt_text=prompt_text, priority=priority)
    try:
        return encode_job(replace(job, sampling=sampling or Sampling())).job
    except InvalidJob as error:
        problem = str(error).removeprefix("job '-': ").replace("$.", "")
        raise InvalidJob(f"a setting is not valid: {problem}") from None


def make_job(record: Record, position: int, template: Job, options: ReadOptions) -> Job:
    """Raises `ValueError`, or `FileError` if no row should run. `position` is the id of a record that has none."""
    if (id := request_id(record, options)) is not None:
        return _api_job(id, record.fields, template, options)
    columns = Columns(record, options)
    prompt, given = _prompt(columns, options), columns.get("id")
    columns.take("id")
    if (images := images_of(columns, prompt)) and isinstance(prompt, str):
        # Only a chat template can mark the places of images.
        prompt = [{"role": "user", "content": prompt}]
    elif images == [] and isinstance(prompt, str) and IMAGE_MARK in prompt:
        raise ValueError(f"its text has {IMAGE_MARK}, and it has no image")
    fields = {"prompt": prompt, "images": images} | _own_settings(template, columns)
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        fields |= chat_fields(prompt, columns, options)
    elif not isinstance(prompt, str):
        if options.system is not None:
            raise ValueError("token ids take no --system; name the chat with --prompt-field")
    elif key := next((key for key in CHAT_COLUMNS if columns.get(key) is not None), None):
        raise columns.refusal(key, "needs a chat, and the prompt is plain text", "add --chat")
    meta = columns.rest["meta"] if columns.rest.keys() == {"meta"} else columns.rest or None
    return replace(template, id=str(position) if given is None else _id_text(given), meta=meta, **fields)


def request_id(record: Record, options: ReadOptions) -> str | None:
    """The `custom_id` of a line of a Batch file, or None for any other record."""
    fields = record.fields
    if options.prompt_field is not None or "custom_id" not in fields or not fields.keys() & {"url", "body", "method"}:
        return None
    if is_blank(fields["custom_id"]):
        raise ValueError("its custom_id is empty")
    return _id_text(fields["custom_id"])


def _api_job(id: str, fields: dict[str, Any], template: Job, options: ReadOptions) -> Job:
    is_chat = options.chat or options.system is not None
    if template.sampling != Sampling() or template.n != 1 or template.prompt_text or is_chat:
        raise FileError("a Batch file holds each request's own settings; leave out the sampling and prompt options")
    if fields.get("method", "POST") != "POST" or not isinstance(body := fields.get("body"), dict):
        raise ValueError('a request needs the method "POST" and an object as its body')
    whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return replace(template, id=id, prompt=None, request=ApiRequest(fields.get("url", ""), whole), meta=[BATCH_MARK])


def _prompt(columns: Columns, options: ReadOptions) -> Any:
    if not (present := [key for key in options.prompt_keys if key in columns.names]):
        raise ValueError(options.no_prompt_column(columns.rest))
    if (key := next((key for key in present if columns.get(key) is not None), None)) is None:
        raise ValueError(f"its {columns.names[present[0]][0]} is empty")
    value = columns.take(key)
    if isinstance(value, str) and key in _LIST_COLUMNS:
        if not value.lstrip().startswith("["):
            raise ValueError(f"{key} must be a JSON list; put plain text in a column called prompt")
    elif isinstance(value, str):
        if _CHAT_TEXT.match(value) and not _WORDS_AFTER_A_LIST.search(value):
            return structured(key, structured(key, value))
        return [{"role": "user", "content": value}] if options.chat or options.system is not None else value
    return structured(key, value) or ""


def _id_text(id: object) -> str:
    if isinstance(id, bool | list | dict | bytes):
        raise ValueError(f"id must be text or a number, not {type(id).__name__}")
    # pandas turns an integer column with a gap into floats.
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()


def _own_settings(template: Job, columns: Columns) -> dict[str, Any]:
    """The fields of the row's job that differ from the template's."""
    own: dict[str, Any] = {}
    column_of: dict[str, str] = {}
    for key in columns.names:
        if key in _REMEDIES and (value := columns.get(key)) is not None and str(value).lower() != _DEFAULTS.get(key):
            raise columns.refusal(key, "is nothing that a row can set", _REMEDIES[key])
        found = _group(key, columns) if key in _GROUPS else _single(key, columns)
        if clash := next((name for name, value in found.items() if own.get(name, value) != value), None):
            raise ValueError(f"two of its columns set {clash}; keep one")
        own |= found
        column_of |= dict.fromkeys(found, columns.names[key][0])
    if not own:
        return {}
    settings = msgspec.to_builtins(template.sampling) | own
    try:
        # A table holds numbers as text, and pandas as floats where another row has none. A lax conversion takes both.
        counts = {name: msgspec.convert(settings.pop(name), int, strict=False) for name in _COUNTS if name in own}
        return counts | {"sampling": msgspec.convert(settings, Sampling, strict=False, str_keys=True)}
    except msgspec.ValidationError as error:
        named = [column for name, column in column_of.items() if re.search(rf"\b{re.escape(name)}\b", str(error))]
        suspects = " or ".join(dict.fromkeys(named or column_of.values()))
        remedy = f"mend the column {suspects}, or give --meta-column for one that is only data"
        raise ValueError(f"its sampling is not valid: {str(error).replace('$.', '')}; {remedy}") from None


def _group(key: str, columns: Columns) -> dict[str, Any]:
    if (value := structured(key, columns.get(key))) is None:
        return {}
    if isinstance(value, Sampling):
        value = msgspec.structs.asdict(value) | msgspec.to_builtins(value)
    elif isinstance(value, dict):
        value = settings_without_padding(value, columns.is_padded)
    else:
        raise columns.refusal(key, "holds no settings", 'write them as {"max_tokens": 64}')
    columns.rest[columns.names[key][0]] = value
    given = {name: one for name, one in value.items() if name not in _DEFAULTS or str(one).lower() != _DEFAULTS[name]}
    if len(settings := {_OTHER_NAMES.get(name, name): one for name, one in given.items()}) < len(given):
        raise ValueError(f"its {key} has one setting under two names; keep one")
    return settings


def _single(key: str, columns: Columns) -> dict[str, Any]:
    if (name := _SINGLES.get(key)) is None:
        return {}
    value = columns.get(key)
    if name == "stop" or key == "guided_regex":
        # A line break is a stop string and no blank, and a bracket need not begin a list.
        value = cell if isinstance(cell := columns.rest[columns.names[key][0]], str) else value
        if name == "stop" and isinstance(value, str) and _LIST_OF_TEXT.match(value):
            value = structured(key, value)
    elif isinstance(value, str):
        value = structured(key, value.strip())
    # OpenAI's `logprobs` is a switch for what every rollout has.
    if value in (None, "", []) or (key == "logprobs" and str(value).lower() in ("true", "false")):
        return {}
    if key == "response_format":
        value = _constraint(value, columns)
    elif key.startswith("guided_"):
        value = {key.removeprefix("guided_"): value}
    return settings_without_padding({name: value}, columns.is_padded)


def _constraint(response_format: Any, columns: Columns) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict() | str() as schema}}:
            return {"json": schema}
    remedy = "give the type text, json_object or json_schema"
    raise columns.refusal("response_format", "is not in OpenAI's form", remedy)
