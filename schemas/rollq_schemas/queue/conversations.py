"""# SEAM: queue.conversations -> queue.episodes."""

from rollq_schemas.queue.episodes import Conversations

__all__ = ["Conversations"]
