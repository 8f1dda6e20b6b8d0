"""Spins 30 frames deep for some seconds, and prints how many nanoseconds it was kept from running."""
import sys
import time

SHORTEST_PAUSE_NS = 2000


def spin(seconds):
    paused, now = 0, time.perf_counter_ns()
    end = now + seconds * 10**9
    while now < end:
        before, now = now, time.perf_counter_ns()
        if now - before > SHORTEST_PAUSE_NS:
            paused += now - before
    print('paused', paused, 'ns')


# Each level is a function of its own, as in a real program.
levels = {'level0': spin}
for depth in range(1, 29):
    exec(f'def level{depth}(seconds): level{depth - 1}(seconds)', levels)
levels['level28'](int(sys.argv[1]))
