// Small classes that are returned in memory or in registers, and functions whose names differ only in signs.
#define APART __attribute__((noinline))

volatile long sink;

struct Owner {
    long a, b;
    APART ~Owner() { sink = a; }
    APART bool operator==(long other) const { return a == other; }
    APART bool operator<(long other) const { return a < other; }
};

struct Holder {
    Owner owner;
};

struct Copied {
    long a;
    explicit Copied(long a) : a(a) {}
    Copied(const Copied &other) : a(other.a) {}
};

struct Plain {
    long a, b;
    ~Plain() = default;
};

static APART Owner owner(long x) { return {x, x + 1}; }
APART Copied copied(long x) { return Copied(x); }
APART Plain plain(long x) { return {x, x + 1}; }

namespace {
APART Holder holder(long x) { return {{x, x + 1}}; }
}

int main(int one, char **) {
    Owner first = owner(one + 4);
    sink = holder(one + 4).owner.b + copied(one + 4).a + plain(one + 4).b;
    sink = (first == 1) + (first < 1) + (first < 2);
}
