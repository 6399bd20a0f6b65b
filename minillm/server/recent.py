"""What the server remembers for one API key, in memory."""

import threading
from typing import Any

MOST_BYTES, MOST_ENTRIES = 128 << 20, 1000


class Recent:
    """Values by name. The least recently used are forgotten."""

    def __init__(self, most_bytes: int = MOST_BYTES, most_entries: int = MOST_ENTRIES) -> None:
        self._most_bytes, self._most_entries = most_bytes, most_entries
        self._entries: dict[str, tuple[Any, int]] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, name: str, value: Any, size: int) -> None:
        """A name is used once. A value that is over the limit by itself is not kept."""
        with self._lock:
            if size <= self._most_bytes:
                self._entries[name], self._bytes = (value, size), self._bytes + size
            while self._bytes > self._most_bytes or len(self._entries) > self._most_entries:
                self._bytes -= self._entries.pop(next(iter(self._entries)))[1]

    def get(self, name: str) -> Any:
        with self._lock:
            if entry := self._entries.pop(name, None):
                self._entries[name] = entry
            return entry[0] if entry else None

    def values(self) -> list[Any]:
        with self._lock:
            return [value for value, _ in self._entries.values()]
