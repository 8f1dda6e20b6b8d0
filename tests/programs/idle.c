// Runs a program only while nothing else wants the CPU: idle PROGRAM [ARGUMENTS].
#define _GNU_SOURCE
#include <sched.h>
#include <unistd.h>

int main(int count, char **words)
{
    return count < 2 || sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}) || execv(words[1], words + 1);
}
