// The `./app` of the docs' examples. It runs for as many milliseconds as it is told.
#include <stdlib.h>
#include <string.h>
#include <sys/sdt.h>
#include <time.h>
#include <unistd.h>

enum colour { RED, GREEN, BLUE };
struct item { const char *name; int id; enum colour c; struct item *next; };
struct item plum = {"plum", 3, BLUE}, apple = {"apple", 1, RED, &plum}, *items = &apple;
volatile long sink;

struct item *find_by_name(const char *name)
{
    struct item *it;

    for (it = items; it; it = it->next) {
        sink = it->id;
        if (strcmp(it->name, name) == 0)
            return it;
    }
    return NULL;
}

int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }

void hit(int i) { sink = i; }

void parse_line(void) {
    for (int i = 0; i < 2000000; i++) sink = i;
}

int main(int count, char **words) {
    for (int i = 0; clock() / 1000 < (count > 1 ? atoi(words[1]) : 60); i++) {
        find_by_name("plum"), hit(i), sink = fib(3);
        parse_line();
        DTRACE_PROBE(example, query__start);
        usleep(100);
    }
}
