"""SEAM: host.logs -> host.monitoring"""

from rollq_worker.host.monitoring import configure_logging

__all__ = ["configure_logging"]
