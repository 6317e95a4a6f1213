"""Making other people's text safe for messages, logs and terminals."""

import re
from collections.abc import Iterable

from rollq_schemas.limits import MAX_ERROR_CHARS

# These are control characters, lone surrogates, line separators and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# People forget to percent-encode a password, so after a colon the login reaches to the last @, even across spaces
# unless the colon begins a port. Two colons before a scheme chain fsspec URLs.
_PASSWORD = r":(?!:[\w+.-]+://)(?:\S*|(?!\d+\b|\s)[^@\n]{,256})"
_LOGIN = re.compile(rf"(?<![\w+.-])([\w+.-]*)://((?!\[)[^\s/:]*{_PASSWORD}|[^\s/:]*)@")
# Here an @ follows the name of a container, a bucket or a repository, or is part of a file's name.
_SCHEMES_WITHOUT_USERS = ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf", "zip", "tar")
# This is the first URL that is no local file, whatever precedes it. A Path leaves a URL only one of its slashes.
_REMOTE = re.compile(r"(?<![\w+.-])(?!file:)([\w+.-]+)://?(.*)", re.DOTALL)
# HTTP libraries also quote a path with its query and no host. The punctuation of the sentence around it stays.
_QUERY = re.compile(r"""(://[^\s?]*|(?<=[\w/)])(?=\?[\w%.-]+=))\?\S*[^\s'")\]>,;.:]""")


def printable(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """`text` on one line, with escape codes spelled out, cut to `limit` characters."""
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def is_printable(text: str) -> bool:
    return _UNPRINTABLE.search(text) is None


def redact(text: str) -> str:
    """`text` without the logins and the queries of the URLs in it. Any part of either may be a secret."""
    return _QUERY.sub(r"\1?***", _LOGIN.sub(_masked_login, text))


def redact_url(url: str) -> str:
    """`redact` for a text that is one URL, spaces and all. A local path stays as it is, so it can be compared."""
    if remote := _REMOTE.search(url):
        spelled = "%20".join(f"{remote[1]}://{remote[2]}".split())
        if (masked := redact(spelled)) != spelled:
            return url[: remote.start()] + masked
    return url


def check_no_secret(what: str, url: str) -> None:
    """Refuse a URL that is bound for Redis if it has a login or a query."""
    if redact_url(url) != url:
        raise ValueError(
            f"{what} holds a secret (a login or a query), which every client could read in Redis; "
            "leave it out, and give workers their credentials through the environment"
        )


def _masked_login(match: re.Match[str]) -> str:
    scheme, login = match.groups()
    if scheme in _SCHEMES_WITHOUT_USERS and ":" not in login:
        return match[0]
    # If the @ may lie within a query, the rest of that query must go too.
    return f"{scheme}://***{'?' if '?' in login else '@'}"


def describe(error: BaseException) -> str:
    """An exception as plain text, even one whose `__str__` raises."""
    from rollq_schemas.errors import RollqError  # That module imports this one.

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
