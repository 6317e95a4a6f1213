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
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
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
