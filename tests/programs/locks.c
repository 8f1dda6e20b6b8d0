// One slow holder and three quick ones take a lock of the kind that is named, while a thread idles on a
// condition variable. Prints how long they waited in all, and how much of that in the slow one's holds.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { QUICK = 3, ROUNDS = 25, HOLD_US = 30000 };
enum { MUTEX, RWLOCK, SEMAPHORE, PI, STDIO, WAITV, REQUEUE, TOKEN, TIMEOUT, SHARED, FLOCK, FCNTL };
static const char *const kinds[] = {"mutex",   "rwlock", "semaphore", "pi",     "stdio", "waitv",
                                    "requeue", "token",  "timeout",   "shared", "flock", "fcntl"};
static int kind, file, token[2];

struct {
    long hits[2];
    union {
        pthread_mutex_t mutex;
        pthread_rwlock_t rwlock;
        sem_t semaphore;
        atomic_uint word;
    };
} cache;
static struct {
    pthread_mutex_t mutex;
    atomic_long waited, behind_slow, slow_held, is_done;
} *shared;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void lock_file(short type) { fcntl(file, F_SETLKW, &(struct flock){.l_type = type}); }

static void take_token(void) {
    if (read(token[0], &(char){0}, 1) != 1) abort();
}

// Says whether it got the lock.
static inline __attribute__((always_inline)) int take(int is_slow) {
    long held = shared->slow_held, start = now(), is_taken = 1;
    switch (kind) {
    case RWLOCK: (is_slow ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&cache.rwlock); break;
    case SEMAPHORE: sem_wait(&cache.semaphore); break;
    case STDIO: flockfile(stdout); break;
    case WAITV: {
        struct futex_waitv on = {.val = 1, .uaddr = (long)&cache.word, .flags = FUTEX_32 | FUTEX_PRIVATE_FLAG};
        while (atomic_exchange(&cache.word, 1)) syscall(SYS_futex_waitv, &on, 1, 0, NULL, 0);
        break;
    }
    case REQUEUE:
        while (atomic_exchange(&cache.word, 1)) syscall(SYS_futex, &cache.word, FUTEX_WAIT_PRIVATE, 1, NULL);
        break;
    case TOKEN: take_token(); break;
    case TIMEOUT: {
        long until = start + (is_slow ? 1000000000 : 5000000);
        struct timespec limit = {until / 1000000000, until % 1000000000};
        is_taken = pthread_mutex_clocklock(&cache.mutex, CLOCK_MONOTONIC, &limit) == 0;
        break;
    }
    case SHARED: pthread_mutex_lock(&shared->mutex); break;
    case FLOCK: flock(file, LOCK_EX); break;
    case FCNTL: lock_file(F_WRLCK); break;
    default: pthread_mutex_lock(&cache.mutex);
    }
    long waited = now() - start, slow = shared->slow_held - held;
    shared->waited += waited;
    shared->behind_slow += slow < waited ? slow : waited;
    return is_taken;
}

static inline __attribute__((always_inline)) void release(void) {
    static atomic_uint elsewhere;
    switch (kind) {
    case RWLOCK: pthread_rwlock_unlock(&cache.rwlock); break;
    case SEMAPHORE: sem_post(&cache.semaphore); break;
    case STDIO: funlockfile(stdout); break;
    case WAITV:
        cache.word = 0;
        syscall(SYS_futex, &cache.word, FUTEX_WAKE_PRIVATE, 1);
        break;
    case REQUEUE:
        cache.word = 0;
        syscall(SYS_futex, &cache.word, FUTEX_REQUEUE_PRIVATE, 0, QUICK, &elsewhere);
        syscall(SYS_futex, &elsewhere, FUTEX_WAKE_PRIVATE, QUICK);
        break;
    case TOKEN:
        if (write(token[1], "", 1) != 1) abort();
        break;
    case SHARED: pthread_mutex_unlock(&shared->mutex); break;
    case FLOCK: flock(file, LOCK_UN); break;
    case FCNTL: lock_file(F_UNLCK); break;
    default: pthread_mutex_unlock(&cache.mutex);
    }
}

static void slow_holder(void) {
    for (int round = 0; round < (kind == TIMEOUT ? 1 : ROUNDS); round++) {
        take(1);
        long start = now();
        usleep(kind == TIMEOUT ? ROUNDS * HOLD_US : HOLD_US);
        shared->slow_held += now() - start;
        release();
        usleep(4000);
    }
    shared->is_done = 1;
}

static void *quick_holder(void *unused) {
    for (; !shared->is_done; usleep(1000))
        if (take(0)) release();
    return unused;
}

static void *idler(void *unused) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&mutex);
    pthread_cond_wait(&work, &mutex);
    return unused;
}

int main(int count, char **arguments) {
    while (strcmp(kinds[kind], arguments[count - 1])) kind++;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    if (kind == PI) pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    if (kind == SHARED) pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(kind == SHARED ? &shared->mutex : &cache.mutex, &attributes);
    if (kind == SEMAPHORE) sem_init(&cache.semaphore, 0, 1);
    if (kind == TOKEN && pipe(token) == 0) release();

    pthread_t threads[QUICK + 1];
    for (int index = 0; index < QUICK; index++) {
        if (kind < SHARED) {
            pthread_create(&threads[index], NULL, quick_holder, NULL);
        } else if (fork() == 0) {
            file = open("lock-file", O_RDWR | O_CREAT, 0600);
            quick_holder(NULL);
            _exit(0);
        }
    }
    pthread_create(&threads[QUICK], NULL, idler, NULL);
    file = open("lock-file", O_RDWR | O_CREAT, 0600);
    slow_holder();
    for (int index = 0; index < QUICK; index++) kind < SHARED ? pthread_join(threads[index], NULL) : wait(NULL);
    fprintf(stderr, "%ld ns waited, %ld ns behind the slow holder\n", shared->waited, shared->behind_slow);
}
