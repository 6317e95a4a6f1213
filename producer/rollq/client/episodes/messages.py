"""What an agent has said to the model, read back from its turns' jobs."""

import asyncio
from typing import Any

from rollq.client.episodes.placing import messages_in
from rollq.client.episodes.replies import is_assistants
from rollq_schemas.episodes import Entry
from rollq_schemas.queue import Queue


async def added_messages(queue: Queue, entries: list[Entry]) -> dict[str, list[Any]]:
    """By job, the messages that the turn added."""
    counts = {entry.job: entry.count for entry in entries}
    added = await asyncio.gather(*(_added(queue, entry, counts) for entry in entries))
    return {entry.job: messages for entry, messages in zip(entries, added, strict=True)}


async def _added(queue: Queue, entry: Entry, counts: dict[str, int]) -> list[Any]:
    job = await queue.jobs.load(entry.job)
    if job is None or job.request is None or not isinstance(job.request.body, dict):
        return []
    messages = messages_in(job.request.path, job.request.body)[counts.get(entry.after or "", 0) - entry.count :]
    if entry.after is not None and entry.edit is None:
        # The reply that the agent has written back stands above already.
        while messages and is_assistants(messages[0]):
            del messages[0]
    return messages
