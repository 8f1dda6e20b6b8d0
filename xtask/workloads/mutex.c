// Eight threads take one mutex in turn, and hold it for long enough that the others go to sleep.
#include <pthread.h>

enum { THREADS = 8, ROUNDS = 100000 };
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void work(int steps) {
    for (volatile int step = 0; step < steps; step++) {}
}

static void *contend(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        pthread_mutex_lock(&mutex);
        work(2000);
        pthread_mutex_unlock(&mutex);
        work(2000);
    }
    return unused;
}

int main(void) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], 0, contend, 0);
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], 0);
}
