#include <ctime>

extern "C" void thrower() { throw 1; }

extern "C" void catcher()
{
    try {
        thrower();
    } catch (int) {
    }
}

int main()
{
    while (std::clock() < CLOCKS_PER_SEC / 3)
        for (int i = 0; i < 1000; i++)
            catcher();
}
