// Calls functions that are named after lockdep's events: 30 acquisitions, of which 10 wait.
#include <unistd.h>

#define EVENT(name) \
    __attribute__((noipa)) void name(void *lock, const char *class, int flags) { __asm__ volatile(""); }
EVENT(lock_acquire)
EVENT(lock_contended)
EVENT(lock_acquired)
EVENT(lock_release)

int main(void) {
    // On the stack, as a probe cannot read a page that has not been touched.
    char class[] = "&queue->lock", lock;
    for (int round = 0; round < 30; round++) {
        lock_acquire(&lock, class, 0);
        if (round % 3 == 0) {
            lock_contended(&lock, class, 0);
            usleep(1000);
        }
        lock_acquired(&lock, class, 0);
        lock_release(&lock, class, 0);
    }
}
