"""What every route does around its own work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rollq.gateway.errors import ApiError, from_exception
from rollq_schemas.errors import RollqError

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]


def application(routes: list[Route]) -> Starlette:
    return Starlette(routes=routes, exception_handlers={HTTPException: _unknown_route})


def route(path: str, handler: Handler, *methods: str) -> Route:
    async def guarded(request: Request) -> Response:
        try:
            return await handler(request)
        except ApiError as error:
            return error.response()
        except RollqError as error:
            return from_exception(error).response()
        except ClientDisconnect:
            return Response(status_code=499)

    return Route(path, guarded, methods=methods or ["POST"])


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


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return unknown_route(request, error.status_code).response()


def unknown_route(request: Request, status: int = 404) -> ApiError:
    return ApiError(status, "unknown_url", f"the gateway serves no {request.method} on this path")
