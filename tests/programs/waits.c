// One thread runs, sleeps and waits for a pipe, 300 ms each. Another waits until the process ends.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { PART_US = 300000 };
static int ends[2];

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void runs(void) {
    for (long until = now() + 1000L * PART_US; now() < until;) {}
}

static void sleeps(void) {
    for (long until = now() + 1000L * PART_US; now() < until;) usleep(1000);
}

static void reads(void) {
    if (read(ends[0], &(char){0}, 1) != 1) abort();
}

static void *writes(void *unused) {
    usleep(PART_US);
    if (write(ends[1], "", 1) != 1) abort();
    return unused;
}

static void *pauses(void *unused) {
    pause();
    return unused;
}

int main(int count, char **arguments) {
    pthread_t thread;
    if (pipe(ends)) abort();
    pthread_create(&thread, NULL, pauses, arguments);
    if (count > 1) pause();
    long start = now();
    runs();
    sleeps();
    pthread_create(&thread, NULL, writes, NULL);
    reads();
    fprintf(stderr, "%ld ns lived\n", now() - start);
}
