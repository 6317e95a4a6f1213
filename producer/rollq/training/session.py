# SEAM: this module -> rollq.episodes.session
from rollq.episodes.session import Session

__all__ = ["Session"]
