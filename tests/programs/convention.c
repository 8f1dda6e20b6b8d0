// What arm64 passes and returns differently from x86-64.
#include <stdlib.h>
#include <sys/sdt.h>

#define KEPT __attribute__((noipa))

struct large { long a, b, c; };
struct doubles { double a, b, c; };
volatile long sink;
long table[2] = {5, 6};

KEPT long many(long a, long b, long c, long d, long e, long f, long g, long h, long i) { return a + i; }
KEPT struct large make_large(long x) { return (struct large){x, x + 1, x + 2}; }
KEPT struct doubles make_doubles(double x) { return (struct doubles){x, x, x}; }
KEPT int jump_away(int (*function)(int)) { return function(-8); }

// The loop begins at the first instruction.
KEPT void count_down(volatile long *to, long rounds)
{
    do
        *to = rounds;
    while (--rounds > 0);
}

#ifdef __aarch64__
__asm__(".globl increment; .type increment, %function; increment:"
        "ldxr x1, [x0]; add x1, x1, 1; stxr w2, x1, [x0]; cbnz w2, increment; ret; .size increment, . - increment");
#endif

int main(int count, char **words)
{
    sink = many(count, 2, 3, 4, 5, 6, 7, 8, 9);
    sink = make_large(count + 4).c;
    sink = make_doubles(count).b;
    count_down(&sink, count + 2);
    sink = jump_away(abs);
    DTRACE_PROBE3(test, point, count, table[1], 77);
}
