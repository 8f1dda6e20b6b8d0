/* Works for 20 ms, and exits. */
#include <time.h>

__attribute__((noipa)) static void work(void)
{
    for (volatile int i = 0; i < 100000; i++) {}
}

int main(void)
{
    while (clock() < CLOCKS_PER_SEC / 50)
        work();
    return 0;
}
