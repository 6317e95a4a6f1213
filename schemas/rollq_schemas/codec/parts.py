# SEAM: rollq_schemas.codec.parts -> rollq_schemas.codec.envelope
from rollq_schemas.codec.envelope import Buffer, Parts, Payload, chunks

__all__ = ["Buffer", "Parts", "Payload", "chunks"]
