// Threads map, touch and unmap memory together for some milliseconds, and so contend for mmap_lock.
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 6, SIZE = 1 << 18 };
static volatile int is_done;

static void *map_and_touch(void *unused) {
    while (!is_done) {
        volatile char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (int at = 0; at < SIZE; at += 4096) memory[at] = 1;
        munmap((void *)memory, SIZE);
    }
    return unused;
}

int main(int count, char **arguments) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], NULL, map_and_touch, NULL);
    usleep(1000 * atoi(arguments[count - 1]));
    is_done = 1;
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
}
