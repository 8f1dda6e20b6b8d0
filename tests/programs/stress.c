// Loads whose number of events is known: each stores to `watched`, on which the tests set a breakpoint.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

volatile long watched;
static pthread_barrier_t barrier;

void touch(void) { watched = 1; }

static void await_file(const char *name) {
    while (access(name, F_OK)) usleep(10000);
}

static void *worker(void *unused) {
    pthread_barrier_wait(&barrier);
    touch();
    return unused;
}

static void threads(int count) {
    pthread_t *all = calloc(count, sizeof *all);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    pthread_barrier_init(&barrier, NULL, count + 1);
    for (int i = 0; i < count; i++)
        if (pthread_create(&all[i], &small, worker, NULL)) abort();
    fclose(fopen("ready", "w"));
    await_file("go");
    // The threads' burst leaves the recorder no CPU, so this has it load its tables first.
    touch(), usleep(300000);
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < count; i++) pthread_join(all[i], NULL);
}

static void libraries(int count) {
    for (int i = 0; i < count; i++) {
        char path[32];
        sprintf(path, "./lib%04d.so", i);
        void (**enter)(void (*)(void)) = dlsym(dlopen(path, RTLD_NOW), "enter");
        (*enter)(touch);
    }
}

static void processes(int count, char *program) {
    for (int i = 0; i < count; i++) {
        int child, status;
        if (posix_spawn(&child, program, NULL, NULL, (char *[]){program, NULL}, NULL)) abort();
        if (waitpid(child, &status, 0) != child || status) abort();
    }
}

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void move_to(int cpu) {
    cpu_set_t set = {0};
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

// It ends on the other CPU, whose ring is full by then.
static long leave_cpu(void) {
    long start = now();
    move_to(0);
    return now() - start;
}

// Prints the time in leave_cpu.
static void naps(int count) {
    long total = 0;
    fclose(fopen("ready", "w"));
    for (int i = 1; i <= count; i++) {
        usleep(1);
        if (i % 500 == 0) move_to(1), total += leave_cpu();
    }
    printf("%ld\n", total);
}

int main(int count, char **words) {
    if (count < 3) return touch(), 0;
    int number = atoi(words[2]);
    if (!strcmp(words[1], "threads")) threads(number);
    if (!strcmp(words[1], "libraries")) libraries(number);
    if (!strcmp(words[1], "processes")) processes(number, words[0]);
    if (!strcmp(words[1], "naps")) naps(number);
    if (!strcmp(words[1], "stores")) {
        fclose(fopen("ready", "w"));
        for (int i = 0; i < number; i++) touch();
    }
    fclose(fopen("finished", "w"));
}
