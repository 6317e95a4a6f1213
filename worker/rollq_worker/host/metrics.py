"""SEAM: host.metrics -> host.monitoring"""

from rollq_worker.host.monitoring import Endpoint

__all__ = ["Endpoint"]
