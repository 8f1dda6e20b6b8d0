"""Known call chains, by the name of a mode. Each runs for CPU time, given in seconds."""
import ctypes
import hashlib
import os
import sys
import threading
import time


def spin(rounds):
    total = 0
    for number in range(rounds):
        total += number * number  # SPIN
    return total


def heavy():
    spin(30000)


def light():
    spin(10000)


class Work:
    def both(self, _):
        heavy()  # HEAVY
        light()
        return 0


def steps():
    # The evaluator is entered again under `sorted`, and for the generator.
    yield sorted([1], key=Work().both)


def repeat(function, seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        function()


def split(seconds):
    repeat(lambda: list(steps()), seconds)


def digest(data=bytes(8 << 20)):
    hashlib.sha256(data)


def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def without_gil(seconds):
    in_threads(lambda: repeat(digest, seconds), lambda: repeat(light, seconds))


def größe():
    名前()


def 名前():
    𐐀𐐁()


def 𐐀𐐁():
    spin(10000)


def names(seconds):
    repeat(größe, seconds)


def generated(seconds):
    """Each function is freed before the next is made, and says in its thread's name which it is."""
    name_thread = ctypes.CDLL(None).prctl
    for number in range(100, 140):
        scope = {'repeat': repeat, 'light': light}
        exec(f'def made{number}(): repeat(light, {seconds / 40})', scope)
        name_thread(15, f'made{number}'.encode())
        scope[f'made{number}']()
        name_thread(15, b'between')
        scope.clear()


def forks(seconds):
    """Each child is gone within 50 ms."""
    for _ in range(int(seconds * 20)):
        if os.fork() == 0:
            repeat(heavy, 0.05)
            os._exit(0)
        os.wait()
    os.execv('./chain', ['chain', '200', '1'])


def descend(depth, seconds):
    return descend(depth - 1, seconds) if depth else repeat(light, seconds)


def deep(seconds):
    sys.setrecursionlimit(5000)
    descend(899, seconds)
    descend(2999, seconds)


def garbage(seconds):
    """Spins in C with the GIL, while the pointers of the thread's state lead to random bytes."""
    ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_void_p
    ctypes.PyDLL('./spoil.so').spoil(ctypes.c_void_p(ctypes.pythonapi.PyThreadState_Get()), int(seconds * 1000))
    repeat(heavy, seconds)


def hog():
    spin(100000)


def doze():
    time.sleep(0.002)


def contend(seconds):
    done = []

    def often():
        while not done:
            doze()

    in_threads(lambda: (repeat(hog, seconds), done.append(True)), often)


def library(seconds):
    import argparse
    import ast
    import io
    import tokenize
    text = open(argparse.__file__).read()

    def once():
        list(tokenize.generate_tokens(io.StringIO(text).readline))
        ast.unparse(ast.parse(text))

    repeat(once, seconds)


def nap(seconds):
    print('ready', flush=True)
    time.sleep(seconds)


def ask(_):
    for _ in range(7):
        os.getppid()


globals()[sys.argv[1]](float(sys.argv[2]))
