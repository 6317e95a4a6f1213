"""What an arq client needs to enqueue `rollout`: give `create_pool` this serializer and queue name."""

from rollq_schemas.codec.arq import deserialize, queue_name, serialize

__all__ = ["deserialize", "queue_name", "serialize"]
