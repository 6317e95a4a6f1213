"""From a record's columns to a job."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch
from rollq.bulk.records import Record
from rollq_schemas.codec.json_limits import check_json
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.text import listing

# These are in order of precedence. A data set that has token ids keeps the text only for people to read.
PROMPT_COLUMNS = ("prompt_token_ids", "messages", "prompt")


def column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def prompt_keys(prompt_field: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if prompt_field is None else (column_key(prompt_field),)


def no_prompt_column(columns: Iterable[str], prompt_field: str | None) -> str:
    wanted = "prompt, messages or prompt_token_ids" if prompt_field is None else repr(prompt_field)
    return f"no column is called {wanted} (found: {listing(columns, 8) or 'none'}); name one with --prompt-field"


class JobMaker:
    """`template` holds what all jobs of a file share."""

    def __init__(self, template: Job, prompt_field: str | None, chat: bool) -> None:
        self.prompt_field = prompt_field
        self.has_requests = False
        self._template = template
        self._keys = prompt_keys(prompt_field)
        self._chat = chat

    def job(self, record: Record, position: int) -> Job:
        """Raises `ValueError`. `position` is the id of a record that has none."""
        if (id := self.request_id(record)) is not None:
            return openai_batch.as_job(self._template, id, record.fields)
        rest = dict(record.fields)
        columns: dict[str, list[str]] = {}
        for name in rest:
            columns.setdefault(column_key(name), []).append(name)
        for key in ("id", *self._keys):
            if len(columns.get(key, ())) > 1:
                raise ValueError(f"the columns {listing(columns[key])} mean the same; keep one")
        candidates = [(key, columns[key][0]) for key in self._keys if key in columns]
        if not candidates:
            raise ValueError(no_prompt_column(rest, self.prompt_field))
        filled = [(key, name) for key, name in candidates if not _is_blank(rest[name])]
        if not filled:
            raise ValueError(f"its {candidates[0][1]} is empty")
        key, name = filled[0]
        prompt = self._prompt(key, rest.pop(name))
        given = rest.pop(columns["id"][0], None) if "id" in columns else None
        return replace(
            self._template,
            id=str(position) if _is_blank(given) else _id_text(given),
            prompt=prompt,
            meta=rest["meta"] if rest.keys() == {"meta"} else rest or None,
        )

    def request_id(self, record: Record) -> str | None:
        """The `custom_id` of a line of an OpenAI Batch file."""
        if self.prompt_field is not None or not openai_batch.is_request(record.fields):
            return None
        if self._template.sampling != Sampling() or self._template.n != 1 or self._chat:
            raise FileError("a Batch file holds each request's own settings; leave out the sampling options")
        if _is_blank(record.fields["custom_id"]):
            raise ValueError("its custom_id is empty")
        self.has_requests = True
        return _id_text(record.fields["custom_id"])

    def _prompt(self, key: str, value: Any) -> Any:
        if isinstance(value, str) and key in ("messages", "prompt_token_ids"):
            # A table holds a list as JSON text.
            check_json(value.encode(errors="replace"))
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                return msgspec.json.decode(value, type=list)
            raise ValueError(f"{key} must be a JSON list; put plain text in a column called prompt")
        if isinstance(value, list) and all(isinstance(message, dict) for message in value):
            # Parquet gives each message the fields of all, and chat templates test whether a field is there.
            return [{name: part for name, part in m.items() if part is not None or name == "content"} for m in value]
        return [{"role": "user", "content": value}] if self._chat and isinstance(value, str) else value


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _id_text(id: object) -> str:
    if isinstance(id, bool | list | dict | bytes):
        raise ValueError(f"id must be text or a number, not {type(id).__name__}")
    # pandas turns an integer column with a gap into floats.
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()
