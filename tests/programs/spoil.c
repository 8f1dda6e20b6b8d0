// Points all that a thread's state holds at memory that is random, but for pointers into itself.
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { FIRST = 7, LAST = 10, WORDS = 1 << 12 };

void spoil(unsigned long *state, int milliseconds)
{
    static unsigned long noise[WORDS];
    unsigned long saved[LAST];
    memcpy(saved, state, sizeof saved);
    for (clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000); clock() < end;) {
        for (int i = FIRST; i < LAST; i++)
            ((volatile unsigned long *)state)[i] = (unsigned long)&noise[rand() % (WORDS / 2)];
        for (int i = 0; i < WORDS; i++)
            noise[i] = rand() % 4 ? (unsigned long)&noise[rand() % (WORDS / 2)] : rand();
    }
    memcpy(state, saved, sizeof saved);
}
