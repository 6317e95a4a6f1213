# SEAM: rollq.gateway.embedded -> rollq.gateway.server
from rollq.gateway.server import Embedded

__all__ = ["Embedded"]
