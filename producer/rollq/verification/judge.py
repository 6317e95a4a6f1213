# SEAM: rollq.verification.judge -> rollq.verification.reference
from rollq.verification.reference import measure

__all__ = ["measure"]
