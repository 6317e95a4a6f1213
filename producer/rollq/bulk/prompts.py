"""From a record's columns to a job."""

import contextlib
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch, sharegpt
from rollq.bulk.padding import settings_without_padding, without_padding
from rollq.bulk.records import Record, parse_cell
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

# These are in order of precedence. A data set that has token ids keeps the text only for people to read.
PROMPT_COLUMNS = ("prompt_token_ids", "messages", "prompt", "conversations", "conversation")
_LIST_COLUMNS = ("prompt_token_ids", "messages", "conversations", "conversation")
_CHAT_COLUMNS = ("tools", "system", "chat_template_kwargs")
_CHAT_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_AS_META = "comes back in meta, and changes nothing"
_LOOKALIKES = {
    **dict.fromkeys(
        ("max_tokens", "temperature", "top_p", "top_k", "sampling_params"),
        "put a row's settings in a column `sampling`",
    ),
    **dict.fromkeys(("image", "images"), "put each image in its message, as an `image_url` part"),
    "system_prompt": "call it `system`",
    "functions": "call it `tools`",
}


def column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def prompt_keys(prompt_field: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if prompt_field is None else (column_key(prompt_field),)


def no_prompt_column(columns: Iterable[str], prompt_field: str | None) -> str:
    wanted = "prompt, messages, conversations or prompt_token_ids" if prompt_field is None else repr(prompt_field)
    return f"no column is called {wanted} (found: {listing(columns, 8) or 'none'}); name one with --prompt-field"


class _Columns:
    """A row's columns by their keys. Those that nobody takes are its meta."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.rest = dict(fields)
        self.names: dict[str, list[str]] = {}
        for name in fields:
            self.names.setdefault(column_key(name), []).append(name)

    def get(self, key: str) -> Any:
        """Returns None for a column that is missing or blank."""
        if len(names := self.names.get(key, ())) > 1:
            raise ValueError(f"the columns {listing(names)} mean the same; keep one")
        return None if not names or _is_blank(self.rest[names[0]]) else self.rest[names[0]]

    def take(self, key: str) -> Any:
        return self.rest.pop(self.names.pop(key)[0]) if key in self.names else None


class JobMaker:
    """`template` holds what all jobs of a file share."""

    def __init__(
        self, template: Job, prompt_field: str | None, chat: bool, system: str | None = None, drop_answer: bool = False
    ) -> None:
        if system is not None and not isinstance(system, str):
            raise FileError(f"the system message must be text, not {type(system).__name__}")
        self.has_requests = False
        self._template, self._prompt_field, self._keys = template, prompt_field, prompt_keys(prompt_field)
        self._chat, self._system, self._drop_answer = chat or system is not None, system, drop_answer
        self._where = ""
        self._remarks: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def job(self, record: Record, position: int) -> Job:
        """Raises `ValueError`. `position` is the id of a record that has none."""
        if (id := self.request_id(record)) is not None:
            return openai_batch.as_job(self._template, id, record.fields)
        self._where, columns = record.where, _Columns(record.fields)
        prompt, given = self._prompt(columns), columns.get("id")
        columns.take("id")
        fields = self._sampling(columns, record.is_padded)
        if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
            fields |= self._chat_fields(prompt, columns, record.is_padded)
        else:
            self._check_unformatted(prompt, columns)
            fields["prompt"] = prompt
        for key in columns.names.keys() & _LOOKALIKES.keys():
            if not _is_blank(columns.rest[name := columns.names[key][0]]):
                self._remark(f"the column {name!r} {_AS_META}; to have it used, {_LOOKALIKES[key]}")
        rest = columns.rest
        meta = rest["meta"] if rest.keys() == {"meta"} else rest or None
        return replace(self._template, id=str(position) if given is None else _id_text(given), meta=meta, **fields)

    def request_id(self, record: Record) -> str | None:
        """The `custom_id` of a line of an OpenAI Batch file."""
        if self._prompt_field is not None or not openai_batch.is_request(record.fields):
            return None
        template = self._template
        if (
            template.sampling != Sampling()
            or template.n != 1
            or template.prompt_text
            or self._chat
            or self._drop_answer
        ):
            raise FileError("a Batch file holds each request's own settings; leave out the sampling and prompt options")
        if _is_blank(record.fields["custom_id"]):
            raise ValueError("its custom_id is empty")
        self.has_requests = True
        return _id_text(record.fields["custom_id"])

    def warn(self) -> None:
        """Say what the rows hold that runs, but perhaps not as meant. Each remark comes once."""
        for remark, count in self._remarks.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            log.warning("%s%s: %s", self._first_places[remark], others, remark)

    def _remark(self, text: str) -> None:
        self._remarks[text] += 1
        self._first_places.setdefault(text, self._where)

    def _prompt(self, columns: _Columns) -> Any:
        if not (present := [key for key in self._keys if key in columns.names]):
            raise ValueError(no_prompt_column(columns.rest, self._prompt_field))
        if (key := next((key for key in present if columns.get(key) is not None), None)) is None:
            raise ValueError(f"its {columns.names[present[0]][0]} is empty")
        value = columns.take(key)
        if isinstance(value, str) and key in _LIST_COLUMNS:
            if not value.lstrip().startswith("["):
                raise ValueError(f"{key} must be a JSON list; put plain text in a column called prompt")
        elif isinstance(value, str):
            if _CHAT_TEXT.match(value):
                with contextlib.suppress(ValueError):
                    return parse_cell(value)
                self._remark("the prompt looks like chat messages but is not valid JSON, so it is sent as plain text")
            return [{"role": "user", "content": value}] if self._chat else value
        return _structured(key, value) or ""

    def _sampling(self, columns: _Columns, is_padded: bool) -> dict[str, Any]:
        """The column stays in the meta too, so that the output says how each row was sampled."""
        if (own := _structured("sampling", columns.get("sampling"))) is None:
            return {}
        if isinstance(own, Sampling):
            own = msgspec.structs.asdict(own) | msgspec.to_builtins(own)
        elif isinstance(own, dict):
            own = settings_without_padding(own, is_padded)
        else:
            self._remark(f"the column 'sampling' {_AS_META}; to have it used, write it as {{\"max_tokens\": 64}}")
            return {}
        columns.rest[columns.names["sampling"][0]] = own
        settings = msgspec.to_builtins(self._template.sampling) | own
        try:
            # pandas turns integers into floats where another row has none, and only a lax conversion takes those.
            n = msgspec.convert(settings.pop("n", self._template.n), int, strict=False)
            return {"n": n, "sampling": msgspec.convert(settings, Sampling, strict=False, str_keys=True)}
        except msgspec.ValidationError as error:
            raise ValueError(f"its sampling is not valid: {str(error).replace('$.', '')}") from None

    def _chat_fields(self, turns: list[dict[str, Any]], columns: _Columns, is_padded: bool) -> dict[str, Any]:
        tools, options = self._tools(columns), _structured("chat_template_kwargs", columns.get("chat_template_kwargs"))
        if not isinstance(options, dict | None):
            raise ValueError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
        options = settings_without_padding(options or {}, is_padded) or None
        messages, tools = without_padding([*map(sharegpt.as_message, turns)], tools, is_padded)
        if any(message.get("role") == "user" and message.get("content") is None for message in messages):
            raise ValueError("a user's message has no text; put that in its field `content`")
        messages = self._with_system(messages, columns.get("system"))
        for key in _CHAT_COLUMNS:
            if key != "tools" or tools is not None or columns.get(key) is None:
                columns.take(key)
        if not (options and options.get("continue_final_message")):
            messages = self._without_answer(messages, columns)
        return {"prompt": messages, "tools": tools, "chat_template_kwargs": options}

    def _tools(self, columns: _Columns) -> list[dict[str, Any]] | None:
        if (tools := _structured("tools", columns.get("tools"))) is None or _are_tools(tools):
            return _with_parsed_schemas([tools] if isinstance(tools, dict) else tools) or None
        self._remark(f"the column 'tools' {_AS_META}; to have it used, give a list of the tools' JSON schemas")
        return None

    def _with_system(self, messages: list[dict[str, Any]], own: Any) -> list[dict[str, Any]]:
        if not isinstance(own, str | None):
            raise ValueError(f"its system must be text, not {type(own).__name__}")
        has_one = messages[0].get("role") in ("system", "developer")
        if has_one and own not in (None, messages[0].get("content")):
            raise ValueError("it has one system message in its chat and another in the column `system`; keep one")
        if self._system is not None and (has_one or own is not None):
            self._remark("the row keeps its own system message, and does not get the one of --system")
        text = self._system if own is None else own
        return messages if has_one or text is None else [{"role": "system", "content": text}, *messages]

    def _without_answer(self, messages: list[dict[str, Any]], columns: _Columns) -> list[dict[str, Any]]:
        end = len(messages)
        while end and messages[end - 1].get("role") == "assistant":
            end -= 1
        if end == len(messages):
            return messages
        if not self._drop_answer:
            self._remark("the chat ends with the assistant's answer, which the model will see; add --drop-answer")
            return messages
        if all(message.get("role") == "system" for message in messages[:end]):
            raise ValueError("its chat has no question before the answer")
        columns.rest["reference_messages"] = messages[end:]
        return messages[:end]

    def _check_unformatted(self, prompt: Any, columns: _Columns) -> None:
        """Text and token ids go to the model as they are, with no chat template to take anything else."""
        if not isinstance(prompt, str):
            if self._system is not None or self._drop_answer:
                raise ValueError("token ids take no --system or --drop-answer; name the chat with --prompt-field")
            return
        for key in _CHAT_COLUMNS:
            if key in columns.names and columns.get(key) is not None:
                self._remark(f"the column {key!r} {_AS_META}, because the prompt is plain text; add --chat to use it")
        if self._drop_answer:
            self._remark("the prompt is plain text, so --drop-answer has nothing to leave out")


def _structured(key: str, value: Any) -> Any:
    """A table holds a list or an object as JSON text, and some hold each item of a list in that way."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [_structured(key, item) for item in value]
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_cell(value)
    except ValueError as error:
        raise ValueError(f"its {key} cannot be read: {error}") from None


def _with_parsed_schemas(value: Any) -> Any:
    """A library that does not know Arrow's JSON type hands such parts of a tool on as text."""
    if isinstance(value, list):
        return list(map(_with_parsed_schemas, value))
    if type(value) is not dict:
        return value
    parts = (name for name in ("function", "parameters", "properties") if name in value)
    return value | {name: _with_parsed_schemas(_structured("tools", value[name])) for name in parts}


def _are_tools(value: Any) -> bool:
    return all(isinstance(tool, dict) or callable(tool) for tool in (value if isinstance(value, list) else [value]))


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _id_text(id: object) -> str:
    if isinstance(id, bool | list | dict | bytes):
        raise ValueError(f"id must be text or a number, not {type(id).__name__}")
    # pandas turns an integer column with a gap into floats.
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()
