"""Making other people's text safe for messages, logs and terminals."""

import re
from collections.abc import Iterable

from rollq_schemas.errors import RollqError
from rollq_schemas.limits import MAX_ERROR_CHARS

# These are control characters, lone surrogates, line separators and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGIN = re.compile(r"(?<=://)([^:/@\s]*):\S*@")
_SECRET_PARAMETER = re.compile(r"([?&][\w-]*(?:password|secret|signature|token)=)[^&\s]*", re.IGNORECASE)


def printable(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """`text` on one line, with escape codes spelled out, cut to `limit` characters."""
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def is_printable(text: str) -> bool:
    return _UNPRINTABLE.search(text) is None


def redact(text: str) -> str:
    """`text` without the passwords of the URLs in it."""
    return _SECRET_PARAMETER.sub(r"\1***", _LOGIN.sub(r"\1:***@", text))


def describe(error: BaseException) -> str:
    """An exception as plain text, even one whose `__str__` raises."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    if not isinstance(error, RollqError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return printable(redact(message))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[str], limit: int = 10, separator: str = ", ") -> str:
    """The first `limit` items, and how many more there are."""
    everything = list(items)
    shown = separator.join(printable(item) for item in everything[:limit])
    return shown if len(everything) <= limit else f"{shown} and {len(everything) - limit:,} more"
