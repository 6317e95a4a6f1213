"""SEAM: rollq_schemas.weights.files -> rollq_schemas.weights"""

# SEAM: rollq_schemas.weights.files -> rollq_schemas.weights
from rollq_schemas.weights import *  # noqa: F403
