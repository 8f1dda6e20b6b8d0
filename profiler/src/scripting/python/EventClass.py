"""Samples as objects. The size of its raw data tells one that Intel's PEBS has written."""

from __future__ import annotations

import struct

EVTYPE_GENERIC, EVTYPE_PEBS, EVTYPE_PEBS_LL, EVTYPE_IBS = range(4)


class PerfEvent:
    event_num = 0
    ev_type = EVTYPE_GENERIC
    # By their offset in the raw data, the names of its words.
    words: dict[int, str] = {}

    def __init__(self, name: str, comm: str, dso: str, symbol: str, raw_buf: bytes) -> None:
        self.name, self.comm, self.dso, self.symbol, self.raw_buf = name, comm, dso, symbol, raw_buf
        for offset, text in self.words.items():
            names = text.split()
            vars(self).update(zip(names, struct.unpack_from(f"{len(names)}Q", raw_buf, offset)))
        PerfEvent.event_num += 1
        PebsEvent.pebs_num += self.ev_type != EVTYPE_GENERIC
        PebsNHM.pebs_nhm_num += self.ev_type == EVTYPE_PEBS_LL

    def show(self) -> None:
        print(f"PMU event: name={self.name:>12}, symbol={self.symbol:>24}, comm={self.comm:>8}, dso={self.dso:>12}")


class PebsEvent(PerfEvent):
    pebs_num = 0
    ev_type = EVTYPE_PEBS
    words = {0: "flags ip ax bx cx dx si di bp sp"}


class PebsNHM(PebsEvent):
    pebs_nhm_num = 0
    ev_type = EVTYPE_PEBS_LL
    words = {**PebsEvent.words, 144: "status dla dse lat"}


def create_event(name: str, comm: str, dso: str, symbol: str, raw_buf: bytes) -> PerfEvent:
    return {144: PebsEvent, 176: PebsNHM}.get(len(raw_buf), PerfEvent)(name, comm, dso, symbol, raw_buf)
