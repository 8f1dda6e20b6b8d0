"""Arithmetic on times, and the names of system calls and errors, as perf's scripts import them."""

from __future__ import annotations

import errno
import os  # noqa: F401 (scripts get it from here)

FUTEX_WAIT, FUTEX_WAKE, FUTEX_PRIVATE_FLAG, FUTEX_CLOCK_REALTIME = 0, 1, 128, 256
FUTEX_CMD_MASK = ~(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME)
NSECS_PER_SEC = 10**9
# Filled by the driver.
SYSCALLS: dict[int, str] = {}


def avg(total: float, count: float) -> float:
    return total / count


def nsecs(seconds: int, nanoseconds: int) -> int:
    return seconds * NSECS_PER_SEC + nanoseconds


def nsecs_secs(nanoseconds: int) -> float:
    return nanoseconds / NSECS_PER_SEC


def nsecs_nsecs(nanoseconds: int) -> int:
    return nanoseconds % NSECS_PER_SEC


def nsecs_str(nanoseconds: int) -> str:
    return "{:5}.{:09}".format(*divmod(int(nanoseconds), NSECS_PER_SEC))


def add_stats(table: dict[object, tuple[float, float, float, int]], key: object, value: float) -> None:
    """Keeps the least, the most, an average in which each value weighs as much as all before it, and a count."""
    if key not in table:
        table[key] = value, value, value, 1
        return
    least, most, average, count = table[key]
    table[key] = min(least, value), max(most, value), (average + value) / 2, count + 1


def clear_term() -> None:
    print("\033[H\033[2J")


def syscall_name(number: int) -> str:
    return SYSCALLS.get(number, str(number))


def strerror(result: int) -> str:
    return errno.errorcode.get(abs(result), f"Unknown {result} errno")
