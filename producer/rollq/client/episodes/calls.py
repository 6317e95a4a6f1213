# SEAM: this module -> rollq.episodes.calls (over -> episode_over)
from rollq.episodes.calls import CallRefused, episode_over

over = episode_over
__all__ = ["CallRefused", "over"]
