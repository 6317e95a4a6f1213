"""The rollq worker. Run it as `rollq worker` or `arq rollq_worker.WorkerSettings`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollq_worker.host.arq_worker import worker_settings

    WorkerSettings: type

__all__ = ["WorkerSettings", "worker_settings"]


def __getattr__(name: str) -> Any:
    # They are built on first use, because vLLM's own processes import this package too and must not read ROLLQ_*.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rollq_worker.host.arq_worker import worker_settings

    return worker_settings() if name == "WorkerSettings" else worker_settings
