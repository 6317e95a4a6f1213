# SEAM: this module -> rollq.episodes.log (Ledger -> EpisodeLog)
from rollq.episodes.log import EpisodeLog

Ledger = EpisodeLog
