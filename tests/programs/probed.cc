// Overloads, templates, strings, and an exception that passes through a function.
#include <cstdio>
#include <stdexcept>
#include <string>

#define KEPT __attribute__((noinline))
volatile long sink;

namespace shop {
enum class State { open = 1, closed };

KEPT int handle(int id) { return sink = id; }
KEPT int handle(const std::string &name, State state) { return sink = name.size() + int(state); }
template <class T> KEPT T twice(T value) { return sink = value + value; }

struct Cart {
    int total = 4;
    KEPT void add(int price) { sink = total += price; }
};

KEPT int check(int value)
{
    if (value % 2)
        throw std::runtime_error("odd");
    return sink = value * 10;
}

KEPT int relay(int value) { return check(value); }
}

int main(int count, char **)
{
    shop::Cart cart;
    shop::handle(count);
    shop::handle(std::string("a name that is long enough for the heap"), count ? shop::State::closed : shop::State::open);
    shop::twice<int>(count);
    shop::twice<long>(count + 1);
    cart.add(count + 2);
    int caught = 0;
    for (int value = 0; value < count + 3; value++) {
        try {
            shop::relay(value);
        } catch (const std::exception &) {
            caught++;
        }
    }
    std::printf("caught %d\n", caught);
}
