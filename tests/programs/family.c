// family PROCESSES THREADS CALLS: each process forks a child that calls execve, and each of those
// runs threads that call hit. With a fourth argument, it first waits for a line of input.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static long calls;
volatile long sink;

__attribute__((noinline)) long hit(long number, const char *text)
{
    return sink = number + text[0] + getpagesize();
}

static void *work(void *unused)
{
    for (long number = 0; number < calls; number++) {
        hit(number, "text");
        if (number % 64 == 63)
            sched_yield();
    }
    return unused;
}

int main(int count, char **words)
{
    int processes = atoi(words[1]), threads = atoi(words[2]);
    pthread_t all[threads];
    calls = atol(words[3]);
    if (count > 4 && getchar() == EOF)
        return 1;
    for (int process = 0; process < processes; process++) {
        if (fork() != 0)
            continue;
        if (fork() == 0)
            execl(words[0], words[0], "0", words[2], words[3], NULL);
        break;
    }
    for (int thread = 1; thread < threads; thread++)
        pthread_create(&all[thread], NULL, work, NULL);
    work(NULL);
    for (int thread = 1; thread < threads; thread++)
        pthread_join(all[thread], NULL);
    while (wait(NULL) > 0) {}
}
