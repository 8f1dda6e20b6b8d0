// Values and lines that are easy to read from the wrong place. Built with -DOTHER, it is a second source file.
#define APART __attribute__((noinline))

#ifdef OTHER
static int level = 2;
int other(void) { return level++; }
#else
#include <string.h>

struct point { int x, y; };
struct big { long a, b, c; };
struct __attribute__((packed)) packed { char c; long l; };

int other(void);
volatile long sink;
long decoy[3] = {111, 222, 333};
const char *names[] = {"apple", "pear", "plum", 0};
static int level = 1;

APART int find(const char *name) {
    int steps = 0;
    for (const char **at = names; *at; at++) {
        steps++;
        if (!strcmp(*at, name)) // Runs 7 times.
            return steps;
    }
    sink += steps;
    return 0;
}

APART void move(struct point *point) { sink = point->x + point->y; }

static APART struct big make_big(long x) {
    __asm__ volatile("" ::"a"(decoy));
    return (struct big){x, x + 1, x + 2};
}

// The jump to another file makes prof replace the return address.
APART struct big make_or_jump(long x, struct big (*volatile next)(long)) {
    if (x < 0)
        __asm__ volatile("jmp *%0" ::"r"(next));
    return (struct big){x, x + 1, x + 2};
}

APART struct packed make_packed(long l) { return (struct packed){1, l}; }
APART struct point make_point(int y) { return (struct point){1, y}; }

APART int hide(int x) {
    {
        int x = 77;
        sink = x; // Hidden here.
    }
    return x + level;
}

static APART void left(int x) { sink += 3 * x; }
static APART void right(int x) { sink += 3 * x; }

static inline int square(int x) {
    sink += x;
    return x * x; // Runs twice.
}

int main(int one, char **arguments) {
    sink = find("plum") + find(arguments[0]) + find("apple");
    move(&(struct point){one, one + 1});
    struct big big = make_big(one + 4);
    sink = big.a + big.b + big.c;
    sink = make_or_jump(one + 4, 0).b;
    sink = make_packed(one + 8).l + make_point(one + 8).y;
    sink = hide(one) + other();
    sink += square(one) + square(one + 1);
    left(one);
    right(one);
    return 0;
}
#endif
