import asyncio
import inspect
import time


async def until(condition, timeout=30):
    """Poll `condition`, which may be async, and return its first true value."""
    began = time.monotonic()
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {inspect.getsource(condition)}"
        # Polling fast through a long wait, such as an engine's start, would take much of a core from it.
        await asyncio.sleep(max(0.01, waited / 100))


async def until_status(client, condition, timeout=30):
    async def check():
        status = await client.status()
        return status if condition(status) else None

    try:
        return await until(check, timeout)
    except AssertionError:
        raise AssertionError(f"still false: {inspect.getsource(condition)}{await client.status()}") from None


async def until_job(client, id, condition, timeout=30):
    async def check():
        return next((job for job in await client.jobs([id]) if condition(job)), None)

    try:
        return await until(check, timeout)
    except AssertionError:
        raise AssertionError(f"still false: {inspect.getsource(condition)}{await client.jobs([id])}") from None


async def freeze_after_progress(client, ids):
    """Let the jobs gain tokens, then freeze them, so that what follows does not race with their end."""
    before = {job.id: job.tokens for job in await client.jobs(ids)}
    await client.resume()
    for id in ids:
        await until_job(client, id, lambda job: job.state == "running" and job.tokens > before[job.id] + 10, 120)
    await client.pause("freeze")
