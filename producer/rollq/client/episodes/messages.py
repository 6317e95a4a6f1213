# SEAM: this module -> rollq.episodes.messages
from rollq.episodes.messages import added_messages

__all__ = ["added_messages"]
