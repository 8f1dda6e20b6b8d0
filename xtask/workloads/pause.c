/* Measures what one sample costs: the pause in the sampled thread, and the recorder's CPU time.
 *
 *   pause fixed|random FRAMES SECONDS [bare]
 *
 * The thread reads the time-stamp counter in a loop, at the bottom of a chain of calls. A jump in the
 * readings is an interrupt. With "random", the chain is drawn anew from 4,096 functions more often than
 * samples come. With "bare", the program interrupts itself with an event that records nothing.
 *
 * It prints the median pause, the number of pauses, and its parent's CPU time meanwhile, in nanoseconds.
 */
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

enum { FUNCTIONS = 4096, HZ = 4999, SHORTEST_NS = 1000, LONGEST_NS = 200000, CHAIN_NS = 100000 };
/* Besides the chain: watch, run, main, and three frames of start-up. */
enum { OTHER_FRAMES = 6, MAX_FRAMES = 1000 };

typedef int link_fn(const uint16_t *path);
static link_fn *const links[FUNCTIONS];
static uint32_t histogram[LONGEST_NS];
static double ns_per_tick;

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

__attribute__((noipa)) static int watch(void)
{
    uint64_t shortest = SHORTEST_NS / ns_per_tick, before = __rdtsc(), end = before + CHAIN_NS / ns_per_tick;
    while (before < end) {
        uint64_t now = __rdtsc();
        if (now - before > shortest && (now - before) * ns_per_tick < LONGEST_NS)
            histogram[(int)((now - before) * ns_per_tick)]++;
        before = now;
    }
    return 0;
}

/* Frames are from 16 to 240 bytes, as in ordinary code. */
#define DEFINE(n)                                                      \
    __attribute__((noipa)) static int link_##n(const uint16_t *path)   \
    {                                                                  \
        volatile char locals[8 + 0##n % 8 * 32];                       \
        locals[0] = 0;                                                 \
        return (*path < FUNCTIONS ? links[*path](path + 1) : watch()) + locals[0]; \
    }
#define NAME(n) link_##n,
#define X8(f, n) f(n##0) f(n##1) f(n##2) f(n##3) f(n##4) f(n##5) f(n##6) f(n##7)
#define X64(f, n) X8(f, n##0) X8(f, n##1) X8(f, n##2) X8(f, n##3) X8(f, n##4) X8(f, n##5) X8(f, n##6) X8(f, n##7)
#define X512(f, n) X64(f, n##0) X64(f, n##1) X64(f, n##2) X64(f, n##3) X64(f, n##4) X64(f, n##5) X64(f, n##6) X64(f, n##7)
#define X4096(f) X512(f, 0) X512(f, 1) X512(f, 2) X512(f, 3) X512(f, 4) X512(f, 5) X512(f, 6) X512(f, 7)
X4096(DEFINE)
static link_fn *const links[FUNCTIONS] = {X4096(NAME)};

__attribute__((noipa)) static void run(int is_random, int length, double seconds)
{
    static uint16_t path[MAX_FRAMES + 1];
    path[length] = FUNCTIONS;
    for (uint64_t end = __rdtsc() + seconds * 1e9 / ns_per_tick; __rdtsc() < end;) {
        for (int i = 0; i < length; i++)
            path[i] = is_random ? random() % FUNCTIONS : i % 8;
        links[path[0]](path + 1);
    }
}

int main(int argc, char **argv)
{
    int frames = argc >= 4 ? atoi(argv[2]) : 0;
    if (frames <= OTHER_FRAMES || frames > MAX_FRAMES) {
        fputs("usage: pause fixed|random FRAMES SECONDS [bare]\n", stderr);
        return 2;
    }
    int64_t start = read_clock(CLOCK_MONOTONIC);
    uint64_t ticks = __rdtsc();
    usleep(20000);
    ns_per_tick = (double)(read_clock(CLOCK_MONOTONIC) - start) / (__rdtsc() - ticks);

    struct perf_event_attr bare = {.type = PERF_TYPE_SOFTWARE, .size = sizeof bare, .freq = 1, .sample_freq = HZ};
    clockid_t parent;
    if ((argc > 4 && syscall(SYS_perf_event_open, &bare, 0, -1, -1, 0) < 0) || clock_getcpuclockid(getppid(), &parent)) {
        perror("pause");
        return 1;
    }
    int is_random = strcmp(argv[1], "random") == 0;
    /* The recorder loads its tables meanwhile. */
    run(is_random, frames - OTHER_FRAMES, 1.0);
    memset(histogram, 0, sizeof histogram);
    int64_t recorder = read_clock(parent);
    run(is_random, frames - OTHER_FRAMES, atof(argv[3]));
    recorder = read_clock(parent) - recorder;

    long pauses = 0, below = 0, median = 0;
    for (int ns = 0; ns < LONGEST_NS; ns++)
        pauses += histogram[ns];
    while (2 * (below += histogram[median]) < pauses)
        median++;
    printf("%ld %ld %ld\n", median, pauses, (long)recorder);
    return 0;
}
