"""The key that opens rewards and the routes that change the fleet. Agents hold the API key, so this is a second one."""

import hmac
import re
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from rollq.gateway.errors import ApiError
from rollq.gateway.requests import bearer_token
from rollq_schemas.errors import RollqError

VARIABLE = "ROLLQ_CONTROL_KEY"
# No client escapes or splits these characters in a path, and this many of them cannot be guessed over HTTP.
KEY_FORM = re.compile(r"[A-Za-z0-9._~+=-]{16,}")
# These name what engines hold for other requests: KV blocks and the hosts that have them, and cached images.
_ENGINE_FIELDS = ("kv_transfer_params", "ec_transfer_params", "features", "uuid")
_ENCLOSING_FIELDS = ("vllm_xargs", "sampling_params", "extra_args", "content", "content_parts", "output")


def checked_control_key(key: str | None, api_key: str | None) -> str | None:
    remedy = f"set {VARIABLE} to the output of `openssl rand -hex 16`"
    if key and not KEY_FORM.fullmatch(key):
        raise RollqError(f"the control key must be 16 or more letters, digits or signs of ._~+=-; {remedy}")
    if key and key in (api_key or ""):
        raise RollqError(f"the control key must differ from the API key, which agents hold; {remedy}")
    return key or None


def noting_the_key(app: ASGIApp, key: str | None) -> ASGIApp:
    """Note how a request holds the key, and take the key out of its path, so that nothing further on can show it."""

    def is_key(text: str) -> bool:
        return key is not None and hmac.compare_digest(text.encode(errors="replace"), key.encode())

    async def note(scope: Scope, receive: Receive, send: Send) -> None:
        first, _, rest = scope["path"].removeprefix("/").partition("/")
        if is_in_path := is_key(first):
            scope.update(path=f"/{rest}", raw_path=quote(f"/{rest}").encode())
        # Some trainers end a path with a slash. A redirect would have to repeat the key.
        scope["path"] = scope["path"].rstrip("/") or "/"
        has_key = is_in_path or is_key(bearer_token(Headers(scope=scope)))
        scope.setdefault("state", {}).update(has_control_key=has_key, has_key_in_path=is_in_path)
        await app(scope, receive, send)

    return note


def wrong_control_key() -> ApiError:
    remedy = f"send the gateway's {VARIABLE} as a bearer token, or use the base URL http://GATEWAY/KEY"
    return ApiError(401, "invalid_control_key", f"the control key is missing or wrong; {remedy}")


def check_control_key(request: Request) -> None:
    if not request.state.has_control_key:
        raise wrong_control_key()


def check_no_key_in_path(request: Request) -> None:
    if request.state.has_key_in_path:
        remedy = "give agents and streams the gateway's URL without it, and change the key"
        raise ApiError(403, "forbidden", f"this agent's URL holds the control key; {remedy}")


def check_no_engine_fields(body: object) -> None:
    """With such a field an agent could read another's prompt, or replace the image that another's model sees."""
    if not isinstance(body, dict):
        return
    # Messages and `input` hold the parts, and may have a `uuid` of their own, which vLLM ignores.
    unseen: list[tuple[object, bool]] = [(body, True), (body.get("messages"), False), (body.get("input"), False)]
    while unseen:
        value, is_read = unseen.pop()
        if isinstance(value, list):
            unseen += ((item, is_read) for item in value if isinstance(item, list | dict))
        elif isinstance(value, dict):
            if is_read and (found := next(filter(value.get, _ENGINE_FIELDS), None)):
                raise ApiError(403, "forbidden", f"`{found}` needs the control key; leave it out, or send that key")
            unseen += ((value[name], True) for name in _ENCLOSING_FIELDS if name in value)
