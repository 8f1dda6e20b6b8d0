/* Spins for good under libc's sorting and printing code, a signal frame, and a thread's start. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int compare(const void *left, const void *right)
{
    printf("%d\n", getpid());
    fflush(stdout);
    for (;;) {}
    return 0;
}

static ssize_t write_cookie(void *cookie, const char *bytes, size_t size)
{
    int numbers[50] = {0};
    qsort(numbers, 50, sizeof *numbers, compare);
    return size;
}

static void handler(int number)
{
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_cookie});
    setbuf(stream, NULL);
    fprintf(stream, "%f\n", 1.5);
}

static void *worker(void *unused)
{
    raise(SIGUSR1);
    return NULL;
}

int main(void)
{
    pthread_t thread;
    signal(SIGUSR1, handler);
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
}
