"""From a record's columns to a job."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch
from rollq.bulk.chats import CHAT_COLUMNS, ChatMaker
from rollq.bulk.columns import Columns, column_key, is_blank, structured
from rollq.bulk.records import Record
from rollq.bulk.settings import own_settings
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.text import listing

# These are in order of precedence. A data set that has token ids keeps the text only for people to read.
PROMPT_COLUMNS = ("prompt_token_ids", "messages", "prompt", "conversations", "conversation")
_LIST_COLUMNS = ("prompt_token_ids", "messages", "conversations", "conversation")
# A list of objects that name a speaker and what was said. It need not be whole, since a spreadsheet cuts long cells.
_CHAT_TEXT = re.compile(
    r"""\s*\[\s*'?\{\s*(?=["']\w+["']\s*:)"""
    r"""(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value|text|parts)["']\s*:)""",
    re.DOTALL,
)
_WORDS_AFTER_A_LIST = re.compile(r"\}\s*+\]\s++\w[^\]]*+\Z")


def prompt_keys(prompt_field: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if prompt_field is None else (column_key(prompt_field),)


def no_prompt_column(columns: Iterable[str], prompt_field: str | None) -> str:
    wanted = "prompt, messages, conversations or prompt_token_ids" if prompt_field is None else repr(prompt_field)
    return f"no column is called {wanted} (found: {listing(columns, 8) or 'none'}); name one with --prompt-field"


class JobMaker:
    """`template` holds what all jobs of a file share."""

    def __init__(
        self,
        template: Job,
        prompt_field: str | None,
        chat: bool,
        system: str | None = None,
        drop_answer: bool = True,
        meta_columns: Iterable[str] = (),
    ) -> None:
        if system is not None and not isinstance(system, str):
            raise FileError(f"the system message must be text, not {type(system).__name__}")
        self.has_requests = False
        self._template, self._prompt_field, self._keys = template, prompt_field, prompt_keys(prompt_field)
        self._chat, self._system = chat or system is not None, system
        self._only_meta = set(map(column_key, [meta_columns] if isinstance(meta_columns, str) else meta_columns))
        self._chats = ChatMaker(system, drop_answer)

    def job(self, record: Record, position: int) -> Job:
        """Raises `ValueError`, or `FileError` if no row should run. `position` is the id of a record that has none."""
        if (id := self.request_id(record)) is not None:
            return openai_batch.as_job(self._template, id, record.fields)
        columns = Columns(record.fields, self._only_meta, self._keys)
        prompt, given = self._prompt(columns), columns.get("id")
        columns.take("id")
        fields = own_settings(self._template, columns, record.is_padded)
        if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
            fields |= self._chats.job_fields(prompt, columns, record.is_padded)
        else:
            self._check_unformatted(prompt, columns)
            fields["prompt"] = prompt
        rest = columns.rest
        meta = rest["meta"] if rest.keys() == {"meta"} else rest or None
        return replace(self._template, id=str(position) if given is None else _id_text(given), meta=meta, **fields)

    def request_id(self, record: Record) -> str | None:
        """The `custom_id` of a line of an OpenAI Batch file."""
        if self._prompt_field is not None or not openai_batch.is_request(record.fields):
            return None
        template = self._template
        if template.sampling != Sampling() or template.n != 1 or template.prompt_text or self._chat:
            raise FileError("a Batch file holds each request's own settings; leave out the sampling and prompt options")
        if is_blank(record.fields["custom_id"]):
            raise ValueError("its custom_id is empty")
        self.has_requests = True
        return _id_text(record.fields["custom_id"])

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
            if _CHAT_TEXT.match(value) and not _WORDS_AFTER_A_LIST.search(value):
                return structured(key, structured(key, value))
            return [{"role": "user", "content": value}] if self._chat else value
        return structured(key, value) or ""

    def _check_unformatted(self, prompt: Any, columns: Columns) -> None:
        """Text and token ids go to the model as they are, with no chat template to take anything else."""
        if not isinstance(prompt, str):
            if self._system is not None:
                raise ValueError("token ids take no --system; name the chat with --prompt-field")
        elif key := next((key for key in CHAT_COLUMNS if columns.get(key) is not None), None):
            raise columns.refusal(key, "needs a chat, and the prompt is plain text", "add --chat")


def _id_text(id: object) -> str:
    if isinstance(id, bool | list | dict | bytes):
        raise ValueError(f"id must be text or a number, not {type(id).__name__}")
    # pandas turns an integer column with a gap into floats.
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()
