"""The columns that say how a row is sampled. Each is used or refused, and all stay in the row's meta."""

import re
from typing import Any

import msgspec

from rollq.bulk.columns import Columns, structured
from rollq.bulk.padding import settings_without_padding
from rollq_schemas.jobs import Job, Sampling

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
    **dict.fromkeys(("thinking_token_budget", "truncate_prompt_tokens", "use_beam_search", "num_beams"), _AS_REQUESTS),
    **dict.fromkeys(("audio", "audios", "video", "videos", "length_penalty"), _AS_REQUESTS),
    **dict.fromkeys(("image", "images", "image_url"), "put each image in its message, as an `image_url` part"),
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


def own_settings(template: Job, columns: Columns, is_padded: bool) -> dict[str, Any]:
    """The fields of the row's job that differ from the template's. Raises `ValueError`, or `FileError`."""
    own: dict[str, Any] = {}
    column_of: dict[str, str] = {}
    for key in columns.names:
        if key in _REMEDIES and (value := columns.get(key)) is not None and str(value).lower() != _DEFAULTS.get(key):
            raise columns.refusal(key, "is nothing that a row can set", _REMEDIES[key])
        found = _group(key, columns, is_padded) if key in _GROUPS else _single(key, columns, is_padded)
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


def _group(key: str, columns: Columns, is_padded: bool) -> dict[str, Any]:
    if (value := structured(key, columns.get(key))) is None:
        return {}
    if isinstance(value, Sampling):
        value = msgspec.structs.asdict(value) | msgspec.to_builtins(value)
    elif isinstance(value, dict):
        value = settings_without_padding(value, is_padded)
    else:
        raise columns.refusal(key, "holds no settings", 'write them as {"max_tokens": 64}')
    columns.rest[columns.names[key][0]] = value
    given = {name: one for name, one in value.items() if name not in _DEFAULTS or str(one).lower() != _DEFAULTS[name]}
    if len(settings := {_OTHER_NAMES.get(name, name): one for name, one in given.items()}) < len(given):
        raise ValueError(f"its {key} has one setting under two names; keep one")
    return settings


def _single(key: str, columns: Columns, is_padded: bool) -> dict[str, Any]:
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
    return settings_without_padding({name: value}, is_padded)


def _constraint(response_format: Any, columns: Columns) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict() | str() as schema}}:
            return {"json": schema}
    raise columns.refusal(
        "response_format", "is not in OpenAI's form", "give the type text, json_object or json_schema"
    )
