"""What an arq client needs to enqueue `rollout`: give `create_pool` this serializer and queue name."""

from rollq_schemas.queue import arq_queue_name as queue_name
from rollq_schemas.queue.arq import deserialize, serialize

__all__ = ["deserialize", "queue_name", "serialize"]
