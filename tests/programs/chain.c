/* A program with a known profile: three quarters of its time under `heavy`, and a quarter under `light`.
 *
 *   chain MILLISECONDS [DEPTH [THREADS]]
 */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

static int milliseconds, depth;
volatile long rounds;

static inline __attribute__((always_inline)) void count(int to)
{
    for (volatile int i = 0; i < to; i++) {}
}

void spin(int units) { count(units * 61803); }
void heavy(void) { spin(3); }
void light(void) { spin(1); }

void work(void)
{
    struct timespec used;
    do {
        heavy();
        light();
        rounds = 1;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < milliseconds);
}

void descend(int levels)
{
    if (levels > 1)
        descend(levels - 1);
    else
        work();
}

void *worker(void *unused)
{
    descend(depth);
    return NULL;
}

int main(int argc, char **argv)
{
    milliseconds = atoi(argv[1]);
    depth = argc > 2 ? atoi(argv[2]) : 1;
    pthread_t thread;
    for (int threads = argc > 3 ? atoi(argv[3]) : 1; threads > 1; threads--)
        pthread_create(&thread, NULL, worker, NULL);
    descend(depth);
    return 0;
}
