"""Who may use the gateway."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request

from rollq.gateway.errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_access(request: Request, api_key: str | None) -> None:
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Anthropic's SDK has a header of its own.
        offered = (given if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in offered):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")
        return
    # Without a key, a web page in a browser on this machine must not be able to use the fleet.
    try:
        names = [urlsplit(f"//{request.headers.get('host', '')}").hostname]
        names += [urlsplit(origin).hostname for origin in request.headers.getlist("origin")]
    except ValueError:
        names = [None]
    if not all(map(is_loopback, names)):
        raise ApiError(403, "forbidden", "without an API key the gateway answers only to localhost")


def check_no_browser(request: Request) -> None:
    """This is all that guards a control address that other machines can reach."""
    if "origin" in request.headers or "sec-fetch-site" in request.headers:
        raise ApiError(403, "forbidden", "the control address answers no web page")
