"""The one place that spells Redis keys. Scripts get the same table as `K`."""

import re

_QUEUE_NAME = re.compile(r"[\w.:@/+-]{1,128}", re.ASCII)

# A name that ends in a colon is a family of keys. What users choose always comes last in a key.
NAMES = (
    *("job:", "spec:", "result:", "progress:", "blob:", "staged:"),
    *("lane:", "lanes", "parked", "delayed", "deadlines", "counts", "busy", "tags", "tagged:", "session:"),
    *("ended", "groups", "grown", "retained", "read", "unread", "trash", "settings", "submitting:", "submitted:"),
    *("kept", "dropped", "bulky", "purged", "awaited", "hungry", "readers", "reader:", "files", "absent"),
    *("of_session:", "of_version:", "episode:", "turns:", "prefix:", "lengths", "rewards:"),
    *("abortable", "aborted", "sizes", "active", "expiring", "streams"),
    *("control", "pending", "overtaken", "history", "pins", "pin:", "staffed"),
    *("workers", "worker:", "held:", "idle", "woken", "wake:", "health:"),
    *("commands:", "replies:", "transfer:", "arq"),
)


def check_queue_name(queue: str) -> None:
    if not isinstance(queue, str) or not _QUEUE_NAME.fullmatch(queue):
        raise ValueError(f"the queue name {queue!r} must be 1 to 128 letters, digits or . _ - : @ / +")


class Keys:
    def __init__(self, queue: str) -> None:
        check_queue_name(queue)
        self.queue = queue
        self._by_name = {name.rstrip(":"): f"rollq:{{{queue}}}:{name}" for name in NAMES}

    def __call__(self, name: str, member: str = "") -> str:
        return self._by_name[name] + member


def arq_queue_name(queue: str = "default") -> str:
    """The arq queue of a rollq queue."""
    return Keys(queue)("arq")


def lua_table(code: str) -> str:
    """Lua that defines `K` from KEYS[1], which is the control key, with the keys that `code` names."""
    used = set(re.findall(r"\bK\.(\w+)", code))
    entries = ", ".join(f"{name.rstrip(':')} = prefix .. '{name}'" for name in NAMES if name.rstrip(":") in used)
    return f"local prefix = KEYS[1]:sub(1, -#'control' - 1)\nlocal K = {{{entries}}}\n"
