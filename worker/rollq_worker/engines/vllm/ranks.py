"""The old name."""

# SEAM: ranks.Ranks -> requests.Ranks
from rollq_worker.engines.vllm.requests import Ranks

__all__ = ["Ranks"]
