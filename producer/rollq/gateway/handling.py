"""What every route does around its own work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rollq.gateway.errors import ApiError, from_exception
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue

T = TypeVar("T")


def application(routes: list[Route]) -> Starlette:
    return Starlette(routes=routes, exception_handlers={HTTPException: _unknown_route})


def route(path: str, handler: Callable[[Request], Awaitable[Response]], method: str = "POST") -> Route:
    async def guarded(request: Request) -> Response:
        try:
            return await handler(request)
        except ApiError as error:
            return error.response()
        except RollqError as error:
            return from_exception(error).response()
        except ClientDisconnect:
            return Response(status_code=499)

    return Route(path, guarded, methods=[method])


async def unless_it_leaves(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work if the client disconnects. The body must have been read."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        is_done = not task.cancel()
    if not is_done:
        raise ClientDisconnect
    return task.result()


async def models(queue: Queue) -> Response:
    status = (await queue.control.snapshot()).status
    names = [name for worker in status.workers for name in worker.model_names] or [*filter(None, [status.model])]
    listed = [*dict.fromkeys(names), *sorted(status.adapters)]
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "rollq"} for name in listed]
    return JSONResponse({"object": "list", "data": data})


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(error.status_code, "unknown_url", f"the gateway serves no {request.method} on this path").response()
