# SEAM: this module -> rollq.episodes.messages
from rollq.episodes.messages import reply_in, said_first, text_of

__all__ = ["reply_in", "said_first", "text_of"]
