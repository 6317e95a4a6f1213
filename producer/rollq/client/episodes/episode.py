# SEAM: this module -> rollq.episodes.episode
from rollq.episodes.episode import Episode, as_reward, checked_settings, get_episode

__all__ = ["Episode", "as_reward", "checked_settings", "get_episode"]
