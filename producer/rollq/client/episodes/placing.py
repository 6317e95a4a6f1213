# SEAM: this module -> rollq.episodes.messages
from rollq.episodes.messages import digest

__all__ = ["digest"]
