# SEAM: this module -> rollq.gateway.episodes
from rollq.gateway.episodes import SessionTurn

__all__ = ["SessionTurn"]
