// hits FUNCTION CALLS: calls one of two functions, which differ in their first instructions, from
// a stack of some depth. Prints the nanoseconds a call.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

volatile long sink;

__attribute__((noinline)) void inner(long number) { sink = number; }

// endbr64, and then a push.
__attribute__((noinline)) long pushes(long number, const char *text)
{
    inner(number);
    __asm__ volatile("" ::: "rbx");
    return number + text[0];
}

// Nothing that the kernel can emulate.
__attribute__((noinline)) long plain(long number, const char *text) { return sink = number + text[0]; }

__attribute__((noinline)) double descend(int depth, long (*function)(long, const char *), long calls)
{
    struct timespec start, end;
    if (depth > 0)
        return descend(depth - 1, function, calls) + sink * 0;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long number = 0; number < calls; number++)
        function(number, "a name");
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls;
}

int main(int count, char **words)
{
    printf("%.1f\n", descend(20, strcmp(words[1], "plain") ? pushes : plain, atol(words[count - 1])));
}
