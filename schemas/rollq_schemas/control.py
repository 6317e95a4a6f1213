"""The control record: the state that every worker of a queue should be in.

It describes the wanted state, and not the commands that lead there, so a worker that joins late or restarts its engine
needs no history. The base weights and each adapter have a slot in it, which holds their wanted `WeightVersion`.

After a rollback, a version number alone does not say whether a token's weights still count. So a weights id begins with
a sequence number, and each weight version lists the rollbacks before it. A token's weights and the current record
therefore decide its `staleness`.
"""

import math
import os
from collections.abc import Collection
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from rollq_schemas.engine_config import EngineConfig
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import TokenId, Version
from rollq_schemas.limits import FORMAT
from rollq_schemas.results import Failure

PauseMode = Literal["wait", "freeze", "handback"]
UpdateMode = Literal["drain", "interrupt"]
CallName = Literal["start", "join", "update", "leave", "alive", "finish", "abort"]
WakeTag = Literal["weights", "kv_cache"]
WAKE_TAGS: frozenset[WakeTag] = frozenset(get_args(WakeTag))

# Workers name folders after these ids.
WeightsId = Annotated[str, Meta(pattern=r"^[0-9a-f]{8,64}\Z")]

WEIGHTS_SLOT = "weights"
SLEEP_REFUSAL = "sleep"
NEEDS_MERGING = "needs_merging"
"""The error code of an adapter's refusal, if the same model could be served as merged weights."""


def adapter_slot(name: str) -> str:
    return f"adapter:{name}"


def adapter_of(slot: str) -> str:
    """The adapter's name, which is empty for the base weights."""
    return slot.partition(":")[2]


def adapter_pause_field(name: str) -> str:
    return f"paused_adapter:{name}"


def scoped_field(field: str, worker: str | None) -> str:
    """`paused` and `asleep` hold for the fleet; `paused:WORKER` and `asleep:WORKER` for one worker."""
    return field if worker is None else f"{field}:{worker}"


class Probe(Struct, frozen=True, kw_only=True):
    """Token sequences with the trainer's logprobs, which a worker must reproduce before it serves."""

    token_ids: Annotated[list[Annotated[list[TokenId], Meta(min_length=2)]], Meta(min_length=1, max_length=64)]
    logprobs: list[list[Annotated[float, Meta(ge=-1e9, le=1e-3)]]]
    """Per sequence, one for each token after the first, at temperature 1."""
    tolerance: Annotated[float, Meta(gt=0, le=100)] | None = None
    """The largest mean absolute difference that passes. By default it follows the precision."""
    full_precision: bool = False
    """Whether the logprobs come from a float32 model."""

    def __post_init__(self) -> None:
        if [len(ids) - 1 for ids in self.token_ids] != [len(row) for row in self.logprobs]:
            raise ValueError("a probe needs one logprob for each token after the first of every sequence")


def probe_tolerance(*, full_precision: bool, quantised: bool) -> float:
    """A mean absolute difference of logprobs. docs/tested.md has the measurements behind these."""
    return 0.45 if quantised else 0.005 if full_precision else 0.2


class Transfer(Struct, frozen=True):
    """Where the trainer waits to send tensors, and to whom."""

    host: str
    port: int
    members: list[str]
    timeout: float
    is_native: bool = False
    """A trainer makes the calls itself, through a gateway. There is then no address, and `timeout` is for each."""

    def __post_init__(self) -> None:
        # JSON has no infinity, so nobody could read the control record again.
        if not math.isfinite(self.timeout):
            raise ValueError(f"a weight transfer needs a finite timeout, not {self.timeout}")


class TransferCall(Struct, frozen=True):
    """One call of a weight transfer, from `send_weights` or from a gateway's trainer, for all its members."""

    id: str
    name: CallName
    info: Any = None
    """A record of weights/transfer.py, the `update_info` of a gateway's trainer, or the reason for an abort."""


class Link(Struct, frozen=True, array_like=True):
    """A checkpoint's folder or a delta's file, within a chain's folder."""

    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]
    checksum: str


class Chain(Struct, frozen=True, kw_only=True):
    """A whole checkpoint, and the deltas that lead from it to a weight version."""

    folder: str
    whole: Link
    deltas: list[Link] = []
    included: int = 0
    """How many of the deltas `whole` already includes. A worker that is a little behind takes these instead of it."""

    def locations(self) -> list[str]:
        return [f"{self.folder}/{link.name}" for link in (self.whole, *self.deltas)]


class Rollback(Struct, frozen=True, array_like=True):
    """It undid the weight versions before the sequence number `sequence` whose version is `floor` or higher."""

    sequence: int
    floor: int


def new_weights_id(sequence: int) -> str:
    """Every token carries this id, so it begins with the number that orders all weight versions of a queue."""
    return f"{sequence:012x}{os.urandom(6).hex()}"


def sequence_of(weights_id: str) -> int:
    """The starting model and weights that the first release stored have shorter ids, and come before all others."""
    return int(weights_id[:12], 16) if len(weights_id) == 24 else 0


class WeightVersion(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One set of base or adapter weights."""

    version: Version
    weights_id: WeightsId
    lineage: str
    """Versions that only `interrupt` updates separate share a lineage. A sample stays within one."""
    source: str | None = None
    transfer: Transfer | None = None
    probe: Probe | None = None
    last_job: int = 0
    """The sequence number of the newest job when it was published."""
    follows: str | None = None
    """The id of the weights that it replaced."""
    checksum: str | None = None
    """Of the files at `source`, if rollq wrote them."""
    stamp: str | None = None
    """Versions with the same stamp have the same weights. It is None where the publisher cannot tell."""
    chain: Chain | None = None
    """A version that was published as a delta has this, and no `source`."""
    keep_cache: bool = False
    rollbacks: list[Rollback] = []
    """Those up to this version. They travel with it, so a rollback that is refused undoes nothing."""

    @property
    def has_files(self) -> bool:
        return self.source is not None or self.chain is not None

    def locations(self) -> list[str]:
        """The folders and files that a worker may read for it."""
        return self.chain.locations() if self.chain else [self.source] if self.source else []

    def undoes(self, version: int, weights_id: str) -> bool:
        """Whether a rollback on the way to this version took back these earlier weights."""
        sequence = sequence_of(weights_id)
        return version > self.version or any(sequence < r.sequence and version >= r.floor for r in self.rollbacks)


def staleness(made_by: Collection[tuple[int, str]], wanted: WeightVersion | None) -> float:
    """How many versions the oldest of these weights, each a version and a weights id, is behind `wanted`.

    It is infinite if a rollback has undone any of them, and otherwise an `int`. This is the only rule of staleness in
    Python. The scripts' own `staleness` is the same rule for Redis.
    """
    if wanted is None:
        return 0
    if any(wanted.undoes(*weights) for weights in made_by):
        return math.inf
    return max((wanted.version - version for version, _ in made_by), default=0)


def stale_failure(made_by: Collection[tuple[int, str]], behind: float, max_staleness: int | None) -> Failure | None:
    """Why a job expires whose tokens have the staleness `behind`, or None if that is within its bound."""
    if max_staleness is None or behind <= max_staleness:
        return None
    if behind == math.inf:
        return Failure("stale", "some of its tokens are from weights that a rollback has undone")
    oldest = min(made_by)[0]
    return Failure(
        "stale",
        f"its oldest token is from version {oldest} and the queue is at {oldest + int(behind)}, "
        f"past its max_staleness of {max_staleness}",
    )


class Pin(Struct, frozen=True):
    """What a pin's workers serve, and its jobs run under."""

    weights: WeightVersion
    adapters: dict[str, WeightVersion]


class Rejection(Struct, frozen=True):
    """A weight version that every worker refused, kept for the caller who waits on it."""

    weights_id: str
    reasons: dict[str, str]
    code: str | None = None
    """The error code that one of the workers gave."""


class Sleep(Struct, frozen=True):
    level: Literal[1, 2]
    mode: Literal["wait", "handback"]
    awake: frozenset[WakeTag] = frozenset()


class Model(Struct, frozen=True):
    """What the queue's first worker served. Later ones must match it."""

    name: str
    fingerprint: str
    logprobs_mode: str


class Command(Struct, frozen=True):
    """A one-off request to a worker's engine."""

    id: str
    name: Literal["reset_prefix_cache", "start_profile", "stop_profile", "health", "rpc", "answer", "join_trainer"]
    method: str = ""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


class Reply(Struct, frozen=True):
    value: Any = None
    error: str | None = None


class GatewayState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What vLLM's server remembers between a trainer's calls. It is in Redis so that any gateway can take the next."""

    group: list[str] = []
    """The workers that have joined the trainer's process group."""
    keep_cache: bool = False
    """The last pause asked for running requests to keep their KV cache."""
    labels: dict[str, str] = {}
    """The trainer's own names for recent weights ids."""
    retired: dict[str, str] = {}
    """The weights ids of adapters, by name, that were unloaded and stay for the jobs accepted before."""


class ControlRecord(Struct, kw_only=True):
    """The record, parsed from its hash of plain-text fields."""

    epoch: int = 0
    """Redis's time of the last change in milliseconds, so a new change outranks a lost one."""
    model: Model | None = None
    traits: dict[str, str] = {}
    """The `engine_config`, as it is stored. A worker with another takes no jobs."""
    weights: WeightVersion | None = None
    adapters: dict[str, WeightVersion] = {}
    paused_adapters: set[str] = set()
    pauses: dict[str | None, PauseMode] = {}
    sleeps: dict[str | None, Sleep] = {}
    fingerprints: dict[str, str] = {}
    """For each weights id, the fingerprint of its source as the first worker to read it found it."""
    rejections: dict[str, Rejection] = {}
    gateway: GatewayState = GatewayState()
    publishers: list[str] = []
    """The ids of the latest clients that have written files for this queue. Only their files are ever pruned."""
    pins: dict[str, Pin] = {}
    pinned_workers: dict[str, str] = {}
    """The pin of each worker that has one."""
    pin: str = ""
    """The pin whose weights stand in for the queue's in this copy of the record."""

    def under(self, pin: str | None) -> "ControlRecord":
        """The record as the workers and clients of a pin see it. They need no other rule than everyone else."""
        if pin is None or (kept := self.pins.get(pin)) is None:
            return self
        return msgspec.structs.replace(self, weights=kept.weights, adapters=kept.adapters, pin=pin)

    @property
    def engine_config(self) -> EngineConfig | None:
        return EngineConfig.from_traits(self.traits)

    def pause_of(self, worker: str | None) -> PauseMode | None:
        return self.pauses.get(worker) or self.pauses.get(None)

    def sleep_of(self, worker: str | None) -> Sleep | None:
        return self.sleeps.get(worker) or self.sleeps.get(None)

    def fields_of(self, worker: str) -> dict[str, str]:
        """The fields of the hash that hold for this worker alone."""
        fields = {scoped_field("paused", worker): str(self.pauses[worker])} if worker in self.pauses else {}
        if worker in self.sleeps:
            fields[scoped_field("asleep", worker)] = as_json(self.sleeps[worker])
        return fields

    def published(self, slot: str) -> WeightVersion | None:
        return self.weights if slot == WEIGHTS_SLOT else self.adapters.get(adapter_of(slot))


def by_slot(record: ControlRecord | Pin) -> dict[str, WeightVersion]:
    """The base weights, if there are any, and then the adapters."""
    base = {} if record.weights is None else {WEIGHTS_SLOT: record.weights}
    return base | {adapter_slot(name): adapter for name, adapter in record.adapters.items()}


def as_json(record: object) -> str:
    return msgspec.json.encode(record).decode()


def parse_control(fields: dict[str, str]) -> ControlRecord:
    control = ControlRecord()
    for field, value in fields.items():
        try:
            _apply(control, field, value)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise CorruptRecord(
                f"the field {field!r} of the control record is not valid ({error}); remove it with HDEL"
            ) from error
    return control


def _apply(control: ControlRecord, field: str, value: str) -> None:
    kind, _, name = field.partition(":")
    match kind:
        case "format" if int(value) > FORMAT:
            raise CorruptRecord(f"the queue has format {value}, and this rollq reads up to {FORMAT}: upgrade it")
        case "epoch":
            control.epoch = int(value)
        case "model":
            control.model = msgspec.json.decode(value, type=Model)
        case "traits":
            control.traits = msgspec.json.decode(value, type=dict[str, str])
        case "weights":
            control.weights = msgspec.json.decode(value, type=WeightVersion)
        case "adapter":
            control.adapters[name] = msgspec.json.decode(value, type=WeightVersion)
        case "paused_adapter":
            control.paused_adapters.add(name)
        case "paused":
            # People set this by hand, so any other value means an ordinary pause.
            control.pauses[name or None] = next((mode for mode in get_args(PauseMode) if mode == value), "wait")
        case "asleep":
            control.sleeps[name or None] = msgspec.json.decode(value, type=Sleep)
        case "gateway":
            control.gateway = msgspec.json.decode(value, type=GatewayState)
        case "publishers":
            control.publishers = value.split()
        case "pin":
            control.fingerprints[name] = value
        case "pinned_weights":
            control.pins[name] = msgspec.json.decode(value, type=Pin)
        case "pinned_worker":
            control.pinned_workers[name] = value
        case "rejected":
            control.rejections[name] = msgspec.json.decode(value, type=Rejection)
