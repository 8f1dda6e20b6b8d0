// A JIT that does what its arguments say, in turn:
//   map=TEXT   adds the code's range and TEXT to its map; the word `end` ends that line
//   load=NAME  adds the code to its jitdump, with a loop on line 7 of script.x
//   move       moves the code, and says so in the jitdump; `back` uses its first place again
//   watched    runs the code until another process has read its map, which must exist
//   first, second, third  run the code for 0.25 s of CPU time, from the function of that name
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// push %rbp; mov %rsp,%rbp; mov $0x400000,%eax; 1: sub $1,%eax; jnz 1b; pop %rbp; ret
static const char loop[] = "\x55\x48\x89\xe5\xb8\x00\x00\x40\x00\x83\xe8\x01\x75\xfb\x5d\xc3";
static char *code;
static FILE *dump;

#define RUNNER(name)                                                                                         \
    void name(void)                                                                                          \
    {                                                                                                        \
        for (clock_t end = clock() + CLOCKS_PER_SEC / 4; clock() < end;)                                     \
            ((void (*)(void))code)();                                                                        \
    }
RUNNER(first)
RUNNER(second)
RUNNER(third)

#define PUT(type, ...) fwrite((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}), 1, dump)

static void put_head(uint32_t kind, uint32_t body_bytes)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (!dump) {
        char path[64];
        sprintf(path, "jit-%d.dump", getpid());
        dump = fopen(path, "w+");
        mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
        PUT(uint32_t, 0x4a695444, 1, 40, 62, 0, getpid(), 0, 0, 0, 0);
    }
    PUT(uint32_t, kind, 16 + body_bytes);
    PUT(uint64_t, now.tv_sec * 1000000000ull + now.tv_nsec);
}

static void load(const char *name)
{
    put_head(2, 16 + (16 + 9) + (16 + 2));
    PUT(uint64_t, (uint64_t)code, 2, (uint64_t)code, 6);
    fwrite("script.x", 9, 1, dump);
    PUT(uint64_t, (uint64_t)code + 9, 7);
    fwrite("\xff", 2, 1, dump);
    put_head(0, 40 + strlen(name) + 1 + sizeof loop);
    PUT(uint64_t, getpid() * 0x100000001ull, (uint64_t)code, (uint64_t)code, sizeof loop, 0);
    fwrite(name, strlen(name) + 1, 1, dump);
    fwrite(loop, sizeof loop, 1, dump);
}

static void move(char *to)
{
    put_head(1, 48);
    PUT(uint64_t, getpid() * 0x100000001ull, (uint64_t)to, (uint64_t)code, (uint64_t)to, sizeof loop, 0);
    code = memcpy(to, code, sizeof loop);
}

void until_read(const char *path)
{
    char event[256];
    int events = inotify_init1(IN_NONBLOCK);
    inotify_add_watch(events, path, IN_ACCESS);
    while (read(events, event, sizeof event) < 0)
        ((void (*)(void))code)();
}

int main(int count, char **words)
{
    char path[64], *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int map = -1;
    code = memcpy(page, loop, sizeof loop);
    sprintf(path, "/tmp/perf-%d.map", getpid());
    for (char **word = words + 1; *word; word++) {
        if (!strncmp(*word, "map=", 4)) {
            map = map >= 0 ? map : open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
            dprintf(map, "%lx %zx %s", (unsigned long)code, sizeof loop, *word + 4);
        } else if (!strcmp(*word, "end"))
            dprintf(map, "\n");
        else if (!strncmp(*word, "load=", 5))
            load(*word + 5);
        else if (!strcmp(*word, "move"))
            move(page + 64);
        else if (!strcmp(*word, "back"))
            code = page;
        else if (!strcmp(*word, "watched"))
            until_read(path);
        else if (!strcmp(*word, "first"))
            first();
        else if (!strcmp(*word, "second"))
            second();
        else if (!strcmp(*word, "third"))
            third();
        fflush(dump);
    }
}
