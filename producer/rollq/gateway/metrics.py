"""The gateway's own Prometheus metrics: requests by route and status, their errors by code, and their times."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A turn takes from a few milliseconds to many minutes.
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_LEFT = 499

REGISTRY = CollectorRegistry()
_requests = Counter("rollq_gateway_requests", "Requests that have ended.", ["route", "status"], registry=REGISTRY)
errors_sent = Counter("rollq_gateway_errors", "Errors, in streams too.", ["code"], registry=REGISTRY)
_in_flight = Gauge("rollq_gateway_requests_in_flight", "Requests under way.", registry=REGISTRY)
_seconds = Histogram(
    "rollq_gateway_request_seconds", "Until the last byte.", ["route"], buckets=_BUCKETS, registry=REGISTRY
)
dropped_clients = Counter("rollq_gateway_dropped_clients", "Clients that did not read.", registry=REGISTRY)


def measured(app: ASGIApp) -> ASGIApp:
    """A route is named as in the table of routes, so that no id, key or stranger's path becomes a label."""

    async def measure(scope: Scope, receive: Receive, send: Send) -> None:
        began, status, state = time.monotonic(), _LEFT, scope.setdefault("state", {})

        async def note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with _in_flight.track_inprogress():
            try:
                await app(scope, receive, note)
            finally:
                route = state.get("label", "unknown")
                _requests.labels(route, status).inc()
                _seconds.labels(route).observe(time.monotonic() - began)

    return measure
