/* Threads and a function with names that a terminal could take for something else. */
#include <pthread.h>
#include <sys/prctl.h>
#include <time.h>

#define TEN(text) text text text text text text text text text text

void spin(void) __asm__("long_" TEN(TEN(TEN("abcdefghij"))) "_end");

void spin(void)
{
    for (volatile int i = 0; i < 100000; i++) {} /* ODD */
}

static void *work(void *name)
{
    struct timespec used;
    prctl(PR_SET_NAME, name);
    do {
        spin();
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec == 0 && used.tv_nsec < 100000000);
    return NULL;
}

int main(void)
{
    char *names[] = { "a;b 12", "\033[2J\xff", "日本語" };
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, work, names[i]);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}
