/* Takes as many page faults as it is told to, each under another stack of 100 random calls. */
#include <stdlib.h>
#include <unistd.h>

static void (*const turns[4])(int);
static volatile int calls;

#define TURN(name)                            \
    static void name(int left)                \
    {                                         \
        if (left > 0)                         \
            turns[rand() % 4](left - 1);      \
        else                                  \
            *(volatile char *)sbrk(4096) = 1; \
        calls++;                              \
    }

TURN(north)
TURN(east)
TURN(south)
TURN(west)

static void (*const turns[4])(int) = {north, east, south, west};

int main(int argc, char **argv)
{
    for (int left = atoi(argv[1]); left > 0; left--) {
        north(100);
        sbrk(-4096);
    }
    return 0;
}
