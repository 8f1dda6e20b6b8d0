"""The names of a tracepoint's numbers, and other help that perf's scripts import."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

# By event and field: what separates the names of bits, or None for the names of values; and the names.
_NAMES: dict[tuple[str, str], tuple[str | None, dict[int, str]]] = {}
_TRACE_FLAGS = ["IRQS_OFF", "IRQS_NOSUPPORT", "NEED_RESCHED", "HARDIRQ", "SOFTIRQ"]


def autodict() -> defaultdict[object, object]:
    """A dictionary in which a missing key is another such."""
    return defaultdict(autodict)


def define_names(event: str, field: str, separator: str | None, names: Iterable[tuple[int, str]]) -> None:
    _NAMES[event, field] = separator, dict(names)


def flag_str(event: str, field: str, value: int) -> str:
    separator, names = _NAMES.get((event, field), (None, {}))
    if not value:
        return names.get(0, "")
    parts = []
    for bits, name in sorted(names.items()):
        if bits and value & bits == bits:
            parts.append(name)
            value &= ~bits
    return f" {separator} ".join(parts)


def symbol_str(event: str, field: str, value: int) -> str:
    return _NAMES.get((event, field), (None, {}))[1].get(value, "")


def trace_flag_str(value: int) -> str:
    return " | ".join(name for bit, name in enumerate(_TRACE_FLAGS) if value >> bit & 1) if value else "NONE"


def taskState(state: int) -> str:
    return {0: "R", 1: "S", 2: "D", 64: "DEAD"}.get(state, "Unknown")


class EventHeaders:
    """The first arguments of a tracepoint's handler."""

    def __init__(self, cpu: int, secs: int, nsecs: int, pid: int, comm: str, callchain: object) -> None:
        self.cpu, self.secs, self.nsecs = cpu, secs, nsecs
        self.pid, self.comm, self.callchain = pid, comm, callchain

    def ts(self) -> int:
        return self.secs * 10**9 + self.nsecs

    def ts_format(self) -> str:
        return f"{self.secs}.{self.nsecs // 1000}"
