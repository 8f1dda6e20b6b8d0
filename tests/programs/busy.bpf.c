/* A BPF program that takes some time to run. */
__attribute__((section("xdp"), used)) int busy(void *context)
{
    volatile unsigned sum = 0;
    for (int i = 0; i < 2000; i++)
        sum += i;
    return 2;
}
