"""The options that `run` and `submit` share, and their form in Python."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from typer import Option

from rollq.bulk.reading import Format
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Sampling
from rollq_schemas.limits import MAX_INT32, MAX_SAMPLES

PROMPTS_HELP = (
    "Files, folders, globs or URLs of JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text; - is standard input."
)


@dataclass
class JobOptions:
    prompt_field: Annotated[str | None, Option(metavar="COLUMN", help="The column that holds the prompt.")] = None
    chat: Annotated[bool, Option("--chat", help="Send each text prompt as a user's chat message.")] = False
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system message of chats that have none. It implies --chat.")
    ] = None
    drop_answer: Annotated[
        bool, Option("--drop-answer/--keep-answer", help="Move the answer that ends a chat to meta, or send it too.")
    ] = True
    meta_columns: Annotated[
        list[str] | None,
        Option("--meta-column", metavar="COLUMN", help="It is only data, whatever its name. May be repeated."),
    ] = None
    prompt_text: Annotated[
        bool, Option("--prompt-text", help="Also write each prompt as text, as the model saw it.")
    ] = False
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="That of text files, such as cp1251. By default Unicode.")
    ] = None
    format: Annotated[Format | None, Option(help="That of the files. By default their suffixes name it.")] = None
    n: Annotated[int, Option("--n", "-n", min=1, max=MAX_SAMPLES, metavar="N", help="Rollouts per prompt.")] = 1
    max_tokens: Annotated[int | None, Option(metavar="N", help="By default the context that is left.")] = None
    temperature: Annotated[float | None, Option(metavar="X", help="By default 1; 0 is greedy.")] = None
    top_p: Annotated[float | None, Option(metavar="X", help="By default 1.")] = None
    top_k: Annotated[int | None, Option(metavar="N", help="By default all tokens.")] = None
    seed: Annotated[int | None, Option(metavar="N", help="Makes the samples repeatable.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Ends a rollout. May be repeated.")] = None
    sampling: Annotated[
        str, Option("--sampling", metavar="JSON", show_default=False, help='Any other setting: {"min_p": 0.05}.')
    ] = "{}"
    experts: Annotated[
        bool | None,
        Option("--experts/--no-experts", help="Require or omit expert indices. By default, if there are any."),
    ] = None
    adapter: Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter that the queue has loaded.")] = None
    priority: Annotated[int, Option(min=-MAX_INT32, max=MAX_INT32, metavar="N", help="Lower runs first.")] = 0

    def as_sampling(self) -> Sampling:
        try:
            given = msgspec.json.decode(self.sampling, type=dict)
        except msgspec.DecodeError as error:
            raise InvalidJob(f'--sampling takes a JSON object, such as {{"min_p": 0.05}}: {error}') from None
        given |= {k: v for k, v in vars(self).items() if k in Sampling.__struct_fields__ and v not in (None, [])}
        try:
            return msgspec.convert(given, Sampling, str_keys=True)
        except msgspec.ValidationError as error:
            raise InvalidJob(f"a setting is not valid: {str(error).replace('$.', '')}") from None

    def for_run(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in Sampling.__struct_fields__}
        return others | {"sampling": self.as_sampling(), "meta_columns": self.meta_columns or ()}
