"""The one place that spells Redis keys. Scripts get the same table as `K`."""

import re

_QUEUE_NAME = re.compile(r"[\w.:@/+-]{1,128}", re.ASCII)

# A name that ends in a colon is a family of keys. What users choose always comes last in a key.
_NAMES = (
    "control",
    "pending",
    "settings",
    "counts",
    "job:",
    "spec:",
    "result:",
    "progress:",
    "blob:",
    "staged:",
    "submitting:",
    "lane:",
    "lanes",
    "parked",
    "delayed",
    "deadlines",
    "tags",
    "tagged:",
    "busy",
    "session:",
    "workers",
    "worker:",
    "held:",
    "idle",
    "wake:",
    "commands:",
    "replies:",
    "ended",
    "grown",
    "groups",
    "retained",
    "unread",
    "read",
    "trash",
    "arq",
    "health:",
)


class Keys:
    def __init__(self, queue: str) -> None:
        if not isinstance(queue, str) or not _QUEUE_NAME.fullmatch(queue):
            raise ValueError(f"the queue name {queue!r} must be 1 to 128 letters, digits or . _ - : @ / +")
        self.queue = queue
        self.prefix = f"rollq:{{{queue}}}:"
        self._by_name = {name.rstrip(":"): self.prefix + name for name in _NAMES}

    def __call__(self, name: str, member: str = "") -> str:
        return self._by_name[name] + member


def lua_table() -> str:
    """Lua that defines `K` from KEYS[1], which is the control key."""
    entries = ", ".join(f"{name.rstrip(':')} = prefix .. '{name}'" for name in _NAMES)
    return f"local prefix = KEYS[1]:sub(1, -#'control' - 1)\nlocal K = {{{entries}}}\n"
