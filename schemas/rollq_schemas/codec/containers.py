# SEAM: rollq_schemas.codec.containers -> rollq_schemas.codec.jobs
from rollq_schemas.codec.jobs import is_missing, plain, plain_tools

__all__ = ["is_missing", "plain", "plain_tools"]
