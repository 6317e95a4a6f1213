# SEAM: rollq_schemas.queue.listening -> rollq_schemas.queue.inbox
from rollq_schemas.queue.inbox import Listener, Notice, parse_notices

__all__ = ["Listener", "Notice", "parse_notices"]
