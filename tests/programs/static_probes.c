// A static probe that fires only while its semaphore is raised, with a long text.
#define _SDT_HAS_SEMAPHORES 1
#include <string.h>
#include <sys/sdt.h>

__attribute__((section(".probes"))) volatile unsigned short shop_query__start_semaphore;
int total = -3;

int main(int count, char **words)
{
    static char query[6000];
    memset(query, 'q', sizeof query - 1);
    if (shop_query__start_semaphore)
        DTRACE_PROBE4(shop, query__start, query, count, total, 77);
    return !shop_query__start_semaphore;
}
