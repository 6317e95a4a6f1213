# SEAM: rollq.training.importance -> rollq.training.collate
from rollq.training.collate import logprob_gap

__all__ = ["logprob_gap"]
