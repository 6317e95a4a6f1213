"""Moved."""

# SEAM: rollq.weights.probe -> rollq.weights.models
from rollq.weights.models import make_probe as make_probe
