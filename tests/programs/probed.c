// Functions with values of each kind, which main calls a known number of times.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KEPT __attribute__((noinline))

enum colour { RED, GREEN = 5, BLUE = -2 };
struct pair { int left; int right; };
struct item {
    const char *name;
    struct { int c[4]; } b;
    unsigned flag : 3;
    int level : 5;
    char tag[8];
    enum colour colour;
};

struct item items[3] = {{"ann", {{1, 2, 3}}, 5, -7, "first", GREEN}, {"bob", {{4, 5, 6}}}, {"cy\033[2J"}};
long counter = 41;
volatile long sink;

KEPT struct item *find_by_name(const char *name)
{
    for (int i = 0; i < 3; i++) {
        sink = i;
        if (strcmp(items[i].name, name) == 0)
            return &items[i];
    }
    return NULL;
}

KEPT long mix(int small, unsigned char byte, long big, enum colour colour, bool yes, struct pair pair, short last)
{
    long sum = small + byte + big;
    sink = sum;
    sink = colour + yes + pair.left * pair.right + last;
    return sum + sink;
}

KEPT int inspect(struct item *a)
{
    return sink = a ? a->level : 0;
}

static inline __attribute__((always_inline)) void tally(int amount)
{
    sink += amount;
    sink ^= 3;
}

// gcc makes a copy of this for its constant.
KEPT static int scaled(int value, int factor)
{
    for (int i = 0; i < value; i++)
        sink += factor;
    return sink;
}

// Without optimisation, a loop begins right after the prologue.
KEPT void count_down(int rounds)
{
    do
        sink++;
    while (--rounds > 0);
}

KEPT int forward(int value)
{
    return scaled(value, 7);
}

KEPT int to_library(const char *digits)
{
    return rand_r(&(unsigned){0}) & 0 ? 0 : atoi(digits);
}

KEPT int by_pointer(int (*function)(int), int value)
{
    return function(value);
}

int (*volatile compare)(const void *, const void *, size_t) = memcmp;
int (*volatile chosen)(int) = abs;

int main(int count, char **words)
{
    int rounds = count > 1 ? atoi(words[1]) : 1;
    for (int round = 0; round < rounds; round++) {
        sink = (long)find_by_name("bob");
        sink = mix(round - 3, 200 + count, 1L << (40 + count), count ? BLUE : RED, count > 0, (struct pair){count, 9}, -count);
        inspect(&items[0]);
        inspect(NULL);
        tally(round);
        tally(12);
        scaled(round % 3, 7);
        forward(2);
        count_down(count + 3);
        to_library("57");
        sink = by_pointer(chosen, -8);
        sink = compare("abc", "abd", 3);
    }
    find_by_name(items[2].name);
    puts("done");
}
