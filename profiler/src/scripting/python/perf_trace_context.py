"""What a handler can ask about the record that it was called for."""

from __future__ import annotations

import types

perf_script_context = types.SimpleNamespace(sample={})


def common_flags(context: types.SimpleNamespace) -> int:
    return int(context.sample["raw_buf"][2])


def common_pc(context: types.SimpleNamespace) -> int:
    return int(context.sample["raw_buf"][3])


def common_lock_depth(context: types.SimpleNamespace) -> int:
    """No kernel has had this field since Linux 2.6."""
    return -1
