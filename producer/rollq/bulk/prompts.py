"""From a record's columns to a job."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch
from rollq.bulk.chats import CHAT_COLUMNS, ChatMaker
from rollq.bulk.columns import AS_META, Columns, Remarks, column_key, is_blank, structured
from rollq.bulk.padding import settings_without_padding
from rollq.bulk.records import Record, parse_cell
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.text import listing

# These are in order of precedence. A data set that has token ids keeps the text only for people to read.
PROMPT_COLUMNS = ("prompt_token_ids", "messages", "prompt", "conversations", "conversation")
_LIST_COLUMNS = ("prompt_token_ids", "messages", "conversations", "conversation")
_CHAT_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_LOOKALIKES = {
    **dict.fromkeys(
        ("max_tokens", "temperature", "top_p", "top_k", "sampling_params"),
        "put a row's settings in a column `sampling`",
    ),
    **dict.fromkeys(("image", "images"), "put each image in its message, as an `image_url` part"),
    "system_prompt": "call it `system`",
    "functions": "call it `tools`",
}


def prompt_keys(prompt_field: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if prompt_field is None else (column_key(prompt_field),)


def no_prompt_column(columns: Iterable[str], prompt_field: str | None) -> str:
    wanted = "prompt, messages, conversations or prompt_token_ids" if prompt_field is None else repr(prompt_field)
    return f"no column is called {wanted} (found: {listing(columns, 8) or 'none'}); name one with --prompt-field"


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
        self._remarks = Remarks()
        self._chats = ChatMaker(system, drop_answer, self._remarks)

    def job(self, record: Record, position: int) -> Job:
        """Raises `ValueError`. `position` is the id of a record that has none."""
        if (id := self.request_id(record)) is not None:
            return openai_batch.as_job(self._template, id, record.fields)
        self._remarks.where, columns = record.where, Columns(record.fields)
        prompt, given = self._prompt(columns), columns.get("id")
        columns.take("id")
        fields = self._sampling(columns, record.is_padded)
        if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
            fields |= self._chats.job_fields(prompt, columns, record.is_padded)
        else:
            self._check_unformatted(prompt, columns)
            fields["prompt"] = prompt
        for key in columns.names.keys() & _LOOKALIKES.keys():
            if not is_blank(columns.rest[name := columns.names[key][0]]):
                self._remarks.add(f"the column {name!r} {AS_META}; to have it used, {_LOOKALIKES[key]}")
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
        if is_blank(record.fields["custom_id"]):
            raise ValueError("its custom_id is empty")
        self.has_requests = True
        return _id_text(record.fields["custom_id"])

    def warn(self) -> None:
        """Say what the rows hold that runs, but perhaps not as meant."""
        self._remarks.warn()

    def _prompt(self, columns: Columns) -> Any:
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
                self._remarks.add(
                    "the prompt looks like chat messages but is not valid JSON, so it is sent as plain text"
                )
            return [{"role": "user", "content": value}] if self._chat else value
        return structured(key, value) or ""

    def _sampling(self, columns: Columns, is_padded: bool) -> dict[str, Any]:
        """The column stays in the meta too, so that the output says how each row was sampled."""
        if (own := structured("sampling", columns.get("sampling"))) is None:
            return {}
        if isinstance(own, Sampling):
            own = msgspec.structs.asdict(own) | msgspec.to_builtins(own)
        elif isinstance(own, dict):
            own = settings_without_padding(own, is_padded)
        else:
            self._remarks.add(f"the column 'sampling' {AS_META}; to have it used, write it as {{\"max_tokens\": 64}}")
            return {}
        columns.rest[columns.names["sampling"][0]] = own
        settings = msgspec.to_builtins(self._template.sampling) | own
        try:
            # pandas turns integers into floats where another row has none, and only a lax conversion takes those.
            n = msgspec.convert(settings.pop("n", self._template.n), int, strict=False)
            return {"n": n, "sampling": msgspec.convert(settings, Sampling, strict=False, str_keys=True)}
        except msgspec.ValidationError as error:
            raise ValueError(f"its sampling is not valid: {str(error).replace('$.', '')}") from None

    def _check_unformatted(self, prompt: Any, columns: Columns) -> None:
        """Text and token ids go to the model as they are, with no chat template to take anything else."""
        if not isinstance(prompt, str):
            if self._system is not None or self._drop_answer:
                raise ValueError("token ids take no --system or --drop-answer; name the chat with --prompt-field")
            return
        for key in CHAT_COLUMNS:
            if key in columns.names and columns.get(key) is not None:
                self._remarks.add(
                    f"the column {key!r} {AS_META}, because the prompt is plain text; add --chat to use it"
                )
        if self._drop_answer:
            self._remarks.add("the prompt is plain text, so --drop-answer has nothing to leave out")


def _id_text(id: object) -> str:
    if isinstance(id, bool | list | dict | bytes):
        raise ValueError(f"id must be text or a number, not {type(id).__name__}")
    # pandas turns an integer column with a gap into floats.
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()
