"""A worker's settings. Each is a flag of `rollq worker` and a ROLLQ_* variable."""

import argparse
import os
import shlex
import socket
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from rollq_schemas.codec.jobs import check_name
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import DEFAULT_URL, check_queue_name
from rollq_schemas.text import check_no_secret, printable, redact

_DAY = 86_400


class StartupError(RollqError):
    """The worker cannot serve this queue as it was set up."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(description="a folder, a Hub id (ORG/NAME[@REVISION]) or an fsspec URL")] = ""
    redis: Annotated[str, Meta(description="the Redis URL")] = DEFAULT_URL
    queue: Annotated[str, Meta(description="the queue to serve")] = "default"
    engine: Annotated[Literal["vllm", "sim"], Meta(description="vllm, or sim for the simulated engine")] = "vllm"
    name: Annotated[str, Meta(description="begins the worker's id; by default the host's name")] = ""
    slots: Annotated[int, Meta(ge=0, le=65_536, description="samples at once; 0 leaves it to the engine")] = 0
    replicas: Annotated[int, Meta(ge=1, le=256, description="workers to start, sharing out the GPUs")] = 1
    lease: Annotated[float, Meta(ge=0.2, le=3600, description="seconds of silence until jobs move on")] = 15.0
    grace: Annotated[float, Meta(ge=0, le=_DAY, description="seconds for jobs to finish after SIGTERM")] = 20.0
    checkpoint_interval: Annotated[
        float, Meta(ge=0.01, le=_DAY, description="seconds between checkpoints of a running job")
    ] = 5.0
    max_attempts: Annotated[int, Meta(ge=1, le=1000, description="tries that a job gets")] = 3
    retry_delay: Annotated[
        float, Meta(ge=0, le=3600, description="seconds before a second try; doubles for each further one")
    ] = 1.0
    retry_jitter: Annotated[float, Meta(ge=0, le=1, description="the share of that delay left to chance")] = 0.5
    stall_timeout: Annotated[
        float, Meta(ge=0.1, le=_DAY, description="seconds without a token until the engine is restarted")
    ] = 180.0
    load_timeout: Annotated[
        float, Meta(ge=0.1, le=_DAY, description="seconds that starting, downloading or loading may take")
    ] = 1800.0
    fetch_patience: Annotated[
        float, Meta(ge=0, le=_DAY, description="seconds for which missing or damaged weights are fetched again")
    ] = 10.0
    weights_dir: Annotated[
        str, Meta(description="a local folder for downloaded weights, which a node's workers share and keep")
    ] = ""
    adapters: Annotated[
        str, Meta(description="a folder or an fsspec URL whose subfolders are LoRA adapters, loaded by name")
    ] = ""
    store: Annotated[str, Meta(description="an fsspec URL for large results and checkpoints")] = ""
    store_above: Annotated[int, Meta(ge=0, description="bytes from which a record goes to the store")] = 1 << 16
    allow_rpc: Annotated[str, Meta(description="engine methods that clients may call, comma-separated")] = ""
    metrics: Annotated[
        str,
        Meta(
            pattern=r"^((.+:)?\d{1,5}(-\d{1,5})?)?$",
            description="serve /metrics, /healthz and /readyz on [HOST:]PORT[-PORT], by default on loopback",
        ),
    ] = ""
    log_format: Annotated[Literal["text", "json"], Meta(description="text or json")] = "text"
    log_prompts: Annotated[int, Meta(ge=0, description="log this many characters of each prompt")] = 0
    slow_job: Annotated[float, Meta(ge=0.1, description="seconds after which a running job is logged")] = 600.0
    engine_log: Annotated[str, Meta(description="a file for vLLM's own output")] = ""
    cap_max_tokens: Annotated[
        bool, Meta(description="true: cap an API request's max_tokens to the context left, instead of refusing it")
    ] = False
    sim_step_ms: Annotated[float, Meta(ge=0, le=60_000, description="simulated time of a step")] = 0.0
    sim_sample_ms: Annotated[float, Meta(ge=0, le=1000, description="added to a step per running sample")] = 0.0
    sim_prefill_ms: Annotated[float, Meta(ge=0, le=1000, description="added to a step per token to prefill")] = 0.0
    sim_cache_tokens: Annotated[
        int, Meta(ge=0, description="the size of a simulated KV cache; with 0 it has no limit and reuses nothing")
    ] = 0
    sim_load_ms: Annotated[float, Meta(ge=0, le=1e7, description="simulated time to load weights")] = 0.0
    sim_experts: Annotated[
        str, Meta(pattern=r"^([1-9]\d*x[1-9]\d*x[1-9]\d*)?$", description="simulate a MoE: LAYERSxTOP_KxEXPERTS")
    ] = ""
    engine_args: tuple[str, ...] = ()

    @property
    def worker_name(self) -> str:
        return self.name or socket.gethostname()

    @property
    def adapter_folder(self) -> str:
        """`adapters` as an absolute path or the URL of a store, so that workers spell it alike."""
        folder = self.adapters.removeprefix("file://").removeprefix("local://")
        return folder.rstrip("/") if not folder or "://" in folder else os.path.abspath(os.path.expanduser(folder))

    @property
    def metrics_address(self) -> tuple[str, range]:
        """A worker takes the first of these ports that is free."""
        host, _, ports = self.metrics.rpartition(":")
        first, _, last = ports.partition("-")
        return host.strip("[]") or "127.0.0.1", range(int(first), min(int(last or first), 65_535) + 1)

    def replica(self, index: int) -> "Settings":
        return msgspec.structs.replace(self, replicas=1, name=f"{self.worker_name}-{index}")

    def as_environment(self) -> dict[str, str]:
        values = {**msgspec.structs.asdict(self), "engine_args": shlex.join(self.engine_args)}
        return {_variable(name): str(value) for name, value in values.items()}


_FIELDS = [field for field in msgspec.structs.fields(Settings) if field.name != "engine_args"]


def _variable(name: str) -> str:
    return f"ROLLQ_{name.upper()}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rollq worker",
        usage="%(prog)s --model MODEL [options] [-- vLLM engine flags]",
        description="Serve a queue. Each option can also be set as a variable: --slots as ROLLQ_SLOTS, "
        "and the engine flags as ROLLQ_ENGINE_ARGS.",
        allow_abbrev=False,
    )
    for field in _FIELDS:
        kind, meta = get_args(field.type)
        default = f" (default: {field.default})" if field.default else ""
        placeholder = {int: "N", float: "X", bool: "BOOL"}.get(kind, "TEXT")
        parser.add_argument(_flag(field.name), metavar=placeholder, help=meta.description + default)
    return parser


def load_settings(argv: Sequence[str] = (), environment: Mapping[str, str] = os.environ) -> Settings:
    """Flags outrank variables. What follows `--` goes to the engine."""
    split = argv.index("--") if "--" in argv else len(argv)
    flags, unknown = _parser().parse_known_args(argv[:split])
    if unknown:
        raise StartupError(
            f"unknown option {printable(redact(unknown[0]))}; see --help, and put vLLM's flags after a lone --"
        )
    values = {}
    for field in _FIELDS:
        text = getattr(flags, field.name) or environment.get(_variable(field.name))
        if text:
            try:
                values[field.name] = msgspec.convert(text, field.type, strict=False)
            except msgspec.ValidationError as error:
                where = f"{_flag(field.name)} (or {_variable(field.name)})"
                raise StartupError(f"{where} cannot be {text!r}: {error}") from None
    try:
        engine_args = (*shlex.split(environment.get(_variable("engine_args"), "")), *argv[split + 1 :])
        settings = Settings(**values, engine_args=engine_args)
        check_queue_name(settings.queue)
        check_name("--name", settings.worker_name)
        check_no_secret("--model", settings.model)
        check_no_secret("--adapters", settings.adapters)
        check_no_secret("--store", settings.store)
        if settings.metrics and len(settings.metrics_address[1]) < settings.replicas:
            raise ValueError("--metrics needs a port up to 65535 for each replica, such as 9400 or 9400-9407")
    except ValueError as error:
        raise StartupError(str(error)) from None
    return settings
