"""The options that `run` and `submit` share, and the job that they describe."""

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
PromptField = Annotated[str | None, Option(metavar="COLUMN", help="The column that holds the prompt.")]
Chat = Annotated[bool, Option("--chat", help="Send each text prompt as a user's chat message.")]
Samples = Annotated[int, Option("--n", "-n", min=1, max=MAX_SAMPLES, metavar="N", help="Rollouts per prompt.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="By default the context that is left.")]
Temperature = Annotated[float | None, Option(metavar="X", help="By default 1; 0 is greedy.")]
TopP = Annotated[float | None, Option(metavar="X", help="By default 1.")]
TopK = Annotated[int | None, Option(metavar="N", help="By default all tokens.")]
Seed = Annotated[int | None, Option(metavar="N", help="Makes the samples repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="Ends a rollout. May be repeated.")]
MoreSampling = Annotated[
    str, Option("--sampling", metavar="JSON", show_default=False, help='Any other setting: {"min_p": 0.05}.')
]
Experts = Annotated[
    bool | None, Option("--experts/--no-experts", help="Require or omit expert indices. By default, if there are any.")
]
Adapter = Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter that the queue has loaded.")]
Priority = Annotated[int, Option(min=-MAX_INT32, max=MAX_INT32, metavar="N", help="Lower runs first.")]


def job_template(n: int, experts: bool | None, adapter: str | None, more: str, **flags: Any) -> Job:
    """Checked now, so that a bad option is one error and not one for each row."""
    try:
        given = msgspec.json.decode(more, type=dict)
    except msgspec.DecodeError as error:
        raise InvalidJob(f'--sampling takes a JSON object, such as {{"min_p": 0.05}}: {error}') from None
    given |= {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        sampling = msgspec.convert(given, Sampling, str_keys=True)
        return encode_job(Job(id="-", prompt="-", sampling=sampling, n=n, experts=experts, adapter=adapter)).job
    except (msgspec.ValidationError, InvalidJob) as error:
        problem = str(error).removeprefix("job '-': ").replace("$.", "")
        raise InvalidJob(f"a setting is not valid: {problem}") from None


def settings_of(template: Job) -> dict[str, Any]:
    """As they read back from JSON, without those that are at their default."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(template))
    del fields["id"], fields["prompt"]
    return {**fields.pop("sampling", {}), **fields}
