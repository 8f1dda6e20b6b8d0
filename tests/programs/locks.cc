// locks.c, with the standard library of C++.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>
#include <vector>

using namespace std::chrono;

std::mutex cache;
static std::atomic<long> waited, behind_slow, slow_held, is_done;

static long now() { return steady_clock::now().time_since_epoch().count(); }

[[gnu::noinline]] void slow_holder() {
    for (int round = 0; round < 25; round++, std::this_thread::sleep_for(4ms)) {
        std::lock_guard guard(cache);
        long start = now();
        std::this_thread::sleep_for(30ms);
        slow_held += now() - start;
    }
    is_done = 1;
}

[[gnu::noinline]] void quick_holder() {
    for (; !is_done; std::this_thread::sleep_for(1ms)) {
        long held = slow_held, start = now();
        std::unique_lock guard(cache);
        long wait = now() - start;
        waited += wait;
        behind_slow += std::min(wait, slow_held - held);
    }
}

int main() {
    std::mutex mutex;
    std::condition_variable work;
    std::vector<std::thread> threads;
    threads.emplace_back([&] {
        std::unique_lock guard(mutex);
        work.wait(guard, [] { return is_done != 0; });
    });
    for (int index = 0; index < 3; index++) threads.emplace_back(quick_holder);
    slow_holder();
    work.notify_all();
    for (auto &thread : threads) thread.join();
    fprintf(stderr, "%ld ns waited, %ld ns behind the slow holder\n", waited.load(), behind_slow.load());
}
