"""The options that `run` and `submit` share, and the job that they describe."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.limits import MAX_INT32, MAX_SAMPLES

Prompts = Annotated[
    str, Argument(metavar="PROMPTS", help="JSON Lines, JSON, CSV, TSV, Parquet or text; - is standard input.")
]


@dataclass
class JobOptions:
    prompt_field: Annotated[str | None, Option(metavar="COLUMN", help="The column that holds the prompt.")] = None
    chat: Annotated[bool, Option("--chat", help="Send each text prompt as a user's chat message.")] = False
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

    def template(self) -> Job:
        """The options are checked here, so that a bad one is one error and not one for each row."""
        try:
            given = msgspec.json.decode(self.sampling, type=dict)
        except msgspec.DecodeError as error:
            raise InvalidJob(f'--sampling takes a JSON object, such as {{"min_p": 0.05}}: {error}') from None
        given |= {k: v for k, v in vars(self).items() if k in Sampling.__struct_fields__ and v not in (None, [])}
        try:
            sampling = msgspec.convert(given, Sampling, str_keys=True)
            job = Job(id="-", prompt="-", sampling=sampling, n=self.n, experts=self.experts, adapter=self.adapter)
            return encode_job(job).job
        except (msgspec.ValidationError, InvalidJob) as error:
            problem = str(error).removeprefix("job '-': ").replace("$.", "")
            raise InvalidJob(f"a setting is not valid: {problem}") from None


def settings_of(template: Job) -> dict[str, Any]:
    """The settings that are not at their default, in the form in which an output's note reads back from JSON."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(template))
    del fields["id"], fields["prompt"]
    return {**fields.pop("sampling", {}), **fields}
