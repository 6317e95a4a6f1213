"""The states of a job that a worker holds, and the moves between them. docs/architecture.md draws this table."""

from typing import Literal

# A job is prepared (decoded, tokenised and restored), waits for a slot, and starts its samples in the engine.
# A stopping job is cut short to go on elsewhere. A failing one has met an error, and its samples are aborted.
Held = Literal["preparing", "waiting", "starting", "running", "stopping", "failing"]
# A finished job has a result, and a failed one can never have one. A faulted job may be the victim of this worker,
# so it gets another try. A returned job is queued again, and a lost one was cancelled or given to another worker.
Gone = Literal["finished", "failed", "faulted", "returned", "lost"]
State = Held | Gone

TRANSITIONS: dict[State, set[State]] = {
    "preparing": {"waiting", "failing", "returned", "lost"},
    "waiting": {"starting", "returned", "lost"},
    "starting": {"running", "stopping", "failing", "finished", "faulted", "returned", "lost"},
    "running": {"stopping", "failing", "finished", "faulted", "returned", "lost"},
    "stopping": {"failing", "finished", "faulted", "returned", "lost"},
    "failing": {"failed", "faulted", "returned", "lost"},
}
UNSTARTED: set[State] = {"preparing", "waiting"}
