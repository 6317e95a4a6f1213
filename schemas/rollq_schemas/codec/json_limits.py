# SEAM: rollq_schemas.codec.json_limits -> rollq_schemas.limits
from rollq_schemas.limits import check_json

__all__ = ["check_json"]
