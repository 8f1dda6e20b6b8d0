// Known stacks for any CPU, a phase after another: portable MILLISECONDS-A-PHASE.
// With no argument, it has a known wait for a lock.
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static long phase_ms;
static volatile int sink, is_handled;

static long cpu_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#define FOR_A_PHASE(times) for (long end = cpu_ms() + times * phase_ms; cpu_ms() < end;)

// It has no frame, so on arm64 its return address is only in a register.
void leaf(int rounds)
{
    while (rounds--)
        sink++;
}

// The lengths vary, so that the timer cannot keep step with them.
void three(void) { leaf(3 * (rand() % 100000)); }
void one(void) { leaf(rand() % 100000); }

void split(void)
{
    FOR_A_PHASE(4)
        for (int i = 0; i < 10; i++)
            three(), one();
}

void busy(void)
{
    FOR_A_PHASE(1)
        leaf(1000000);
}

void realigned(int bytes)
{
    volatile char aligned[64] __attribute__((aligned(64))), *variable = alloca(bytes);
    aligned[0] = variable[0] = 0;
    busy();
}

void large_frame(void)
{
    volatile char room[5000];
    room[0] = 0;
    realigned(100 + sink % 2);
}

int compare(const void *left, const void *right)
{
    busy();
    return 0;
}

void sort(void) { qsort((int[]){1, 2}, 2, sizeof(int), compare); }

void plain_handler(int number)
{
    busy();
    is_handled = 1;
}

void informed_handler(int number, siginfo_t *about, void *context)
{
    busy();
    is_handled = 1;
}

void await_signal(void)
{
    while (!is_handled) {}
}

void interrupted(struct sigaction action)
{
    is_handled = 0;
    sigaction(SIGVTALRM, &action, NULL);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
    await_signal();
}

void signal_plain(void) { interrupted((struct sigaction){.sa_handler = plain_handler}); }
void signal_informed(void) { interrupted((struct sigaction){.sa_sigaction = informed_handler, .sa_flags = SA_SIGINFO}); }

void read_clock(void)
{
    FOR_A_PHASE(1)
        for (int i = 0; i < 10000; i++)
            clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
}

void call_kernel(void)
{
    FOR_A_PHASE(1)
        for (int i = 0; i < 1000; i++)
            getppid();
}

void *in_thread(void *unused)
{
    busy();
    return NULL;
}

void other_thread(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, in_thread, NULL);
    pthread_join(thread, NULL);
}

pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

void *waiter(void *unused)
{
    pthread_mutex_lock(&gate);
    return NULL;
}

void holder(void)
{
    pthread_t thread;
    pthread_mutex_lock(&gate);
    pthread_create(&thread, NULL, waiter, NULL);
    // glibc's word is 2 once a thread is about to wait.
    while (*(volatile int *)&gate != 2)
        usleep(1000);
    usleep(500000);
    pthread_mutex_unlock(&gate);
    pthread_join(thread, NULL);
}

// The thread has the phase's name while it runs.
#define PHASE(function) prctl(PR_SET_NAME, #function), function(), prctl(PR_SET_NAME, "between")

int main(int count, char **words)
{
    if (count < 2) {
        holder();
        return 0;
    }
    phase_ms = atol(words[1]);
    PHASE(split);
    PHASE(large_frame);
    PHASE(sort);
    PHASE(signal_plain);
    PHASE(signal_informed);
    PHASE(read_clock);
    PHASE(call_kernel);
    PHASE(other_thread);
}
