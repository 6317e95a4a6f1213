"""Moved."""

# SEAM: rollq.weights.wrappers -> rollq.weights.models
from rollq.weights.models import unwrap as unwrap
