"""Runs a script that was written for perf: driver.py SCRIPT [ARGUMENTS].

Standard input has pickled tuples, each after its length. The first has the source of the modules that
scripts import, the events, and the names of system calls. Each of the others has the threads' names, the
sampled functions and the frames that are new, its distinct stacks, a row of numbers for each record, and what
only some rows have.
"""

from __future__ import annotations

import gc
import os
import pickle
import struct
import sys
import types
from collections.abc import Callable, Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Dictionary = dict[str, Any]
    Handler = Callable[[Dictionary, Any], object]

ROW = struct.Struct("=13Q")
SWITCH = 2**64 - 1
VARIADIC = 4
SAMPLE = {
    "pid": 0,
    "tid": 0,
    "cpu": 0,
    "ip": 0,
    "time": 0,
    "period": 0,
    "phys_addr": 0,
    "addr": 0,
    "values": [(0, 0, 0)],
    "weight": 0,
    "transaction": 0,
    "datasrc": 0x5080021,
    "datasrc_decode": "|OP N/A|LVL N/A|SNP N/A|TLB N/A|LCK N/A|BLK  N/A",
    "cpumode": 0,
}


def messages() -> Iterator[Any]:
    with os.fdopen(os.dup(0), "rb") as pipe, open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        while size := pipe.read(8):
            yield pickle.loads(pipe.read(int.from_bytes(size, sys.byteorder)))


def load(name: str, source: str | bytes, path: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def takes(function: Any, count: int) -> bool:
    """Older scripts lack the last parameter, the sample's dictionary."""
    code = getattr(function, "__code__", None)
    return code is None or code.co_argcount >= count or bool(code.co_flags & VARIADIC)


def handler_of(script: Dictionary, tracepoint: Any) -> Handler | None:
    process, unhandled = script.get("process_event"), script.get("trace_unhandled")
    name, names, _ = tracepoint or ("", [], [])
    own = script.get(name)
    if not tracepoint or not (own or unhandled):
        return process and (lambda sample, _: process(sample))
    context = sys.modules["perf_trace_context"].perf_script_context
    keys = ["common_" + key for key in ("cpu", "s", "ns", "pid", "comm", "callchain")] + names
    function: Any = own or unhandled
    is_whole = takes(function, len(keys) + 3 if own else 4)

    def call(sample: Dictionary, fields: Any) -> None:
        numbers, context.sample = sample["sample"], sample
        values = [numbers["cpu"], *divmod(numbers["time"], 10**9), numbers["tid"], sample["comm"]]
        values += [sample["callchain"], *fields]
        function(name, context, *(values if own else [dict(zip(keys, values))]), *[sample] * is_whole)

    return call


def frame_of(address: int, symbol: Any, file: Any) -> Dictionary:
    frame: Dictionary = {"ip": address}
    if symbol:
        name, start, end, offset = symbol
        frame.update(sym={"start": start, "end": end, "binding": None, "name": name}, sym_off=offset)
    if file:
        frame["dso"] = file[0]
    return frame


def model_of(start: Dictionary, symbol: str | None, file: Any, bounds: Any) -> Dictionary:
    """What the samples in one function have in common."""
    model = start.copy()
    if symbol is not None:
        model["symbol"], model["symoff"] = symbol, 0
    if file:
        model["dso"], model["dso_bid"] = file
    if bounds:
        model["dso_map_start"], model["dso_map_end"] = bounds
    return model


def play(script: Dictionary, events: Any, stream: Iterator[Any]) -> None:
    process, switched = script.get("process_event"), script.get("context_switch")
    handlers = [handler_of(script, tracepoint) for *_, tracepoint in events]
    is_plain = [process and not tracepoint for *_, tracepoint in events]
    rest: Dictionary = {"callchain": None, "raw_buf": b"", "brstack": [], "brstacksym": [], "iregs": "", "uregs": ""}
    starts = [{"ev_name": name, "attr": attr, "sample": None, "comm": "", **rest} for name, attr, *_ in events]
    comms: list[str] = []
    frames: list[Dictionary] = []
    models: list[Dictionary] = []
    for new_comms, new_places, new_frames, chains, rows, extras in stream:
        comms += new_comms
        models += [model_of(starts[event], *parts) for event, *parts in new_places]
        frames += [frame_of(*parts) for parts in new_frames]
        stacks = [[], *(list(map(frames.__getitem__, memoryview(numbers).cast("I"))) for numbers in chains)]
        used = 0
        for event, comm, place, offset, chain, pid, tid, cpu, ip, time, period, mode, extra in ROW.iter_unpack(rows):
            if event == SWITCH:
                used = extra
                if switched:
                    switched(*extras[extra - 1])
                continue
            sample, inner = models[place].copy(), SAMPLE.copy()
            inner["pid"] = pid
            inner["tid"] = tid
            inner["cpu"] = cpu
            inner["ip"] = ip
            inner["time"] = time
            inner["period"] = period
            inner["cpumode"] = mode
            sample["sample"] = inner
            sample["comm"] = comms[comm]
            sample["callchain"] = stacks[chain].copy()
            if "symoff" in sample:
                sample["symoff"] = offset
            fields = None
            if extra != used:
                used, more = extra, extras[extra - 1]
                inner.update(more.pop("sample", ()))
                fields = more.pop("fields", None)
                sample.update(more)
            if process and is_plain[event]:
                process(sample)
            elif handler := handlers[event]:
                handler(sample, fields)


def main() -> None:
    stream = messages()
    sources, events, syscalls = next(stream)
    modules = {name: load(name, source, f"<{name}>") for name, source in sources.items()}
    modules["Util"].SYSCALLS.update(syscalls)
    for name, _, named_fields in (tracepoint for *_, tracepoint in events if tracepoint):
        for field, separator, values in named_fields:
            modules["Core"].define_names(name, field, separator, values)

    del sys.argv[0]
    with open(sys.argv[0], "rb") as file:
        script = vars(load("__main__", file.read(), sys.argv[0]))
    if script.get("perf_db_export_mode"):
        sys.exit("prof: this script needs perf's database export: use `prof data convert --to-sqlite`")
    # The frames live to the end, and would be searched for cycles again and again.
    gc.set_threshold(100_000)
    script.get("trace_begin", tuple)()
    try:
        play(script, events, stream)
    except KeyboardInterrupt:
        pass
    script.get("trace_end", tuple)()
    sys.stdout.flush()


# The script takes this module's name, which must not end its globals.
DRIVER = sys.modules[__name__]
try:
    main()
except BrokenPipeError:
    # A reader that has seen enough is no failure.
    os._exit(0)
