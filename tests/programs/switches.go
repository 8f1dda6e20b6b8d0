// Each way in which Go leaves a goroutine's stack, a phase after another: switches MILLISECONDS-A-PHASE.
package main

/*
#include <pthread.h>
extern void calledBack(int);

// The store after a call keeps that from becoming a jump.
#define KEPT static __attribute__((noipa))
static volatile int c_sink;

KEPT void c_spin(void) { for (volatile int i = 0; i < 1000000; i++) {} }
KEPT void c_outer(void) { c_spin(); c_sink = 0; }
KEPT void c_calls_back(int again) { calledBack(again); c_sink = 0; }
KEPT void *c_thread(void *unused) { calledBack(-1); return unused; }

static void c_starts_thread(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, c_thread, NULL);
	pthread_join(thread, NULL);
}
*/
import "C"

import (
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

var sink, random, phaseMs int

func cpuMs() int {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return int((usage.Utime.Nano() + usage.Stime.Nano()) / 1e6)
}

//go:noinline
func repeat(phases int, work func()) {
	for end := cpuMs() + phases*phaseMs; cpuMs() < end; {
		work()
	}
}

//go:noinline
func spin(rounds int) {
	for i := 0; i < rounds; i++ {
		sink += i
	}
}

// The lengths vary, so that the timer cannot keep step with them.
func length() int {
	random = (random*1103515245 + 12345) & 0x7fffffff
	return random % 100000
}

//go:noinline
func three() { spin(3 * length()) }

//go:noinline
func one() { spin(length()) }

func split() {
	for i := 0; i < 10; i++ {
		three()
		one()
	}
}

func callC() { C.c_outer() }

//go:noinline
func descend(depth int) byte {
	var room [1000]byte
	if depth > 0 {
		room[depth] = descend(depth - 1)
	}
	return room[sink&1]
}

//go:noinline
func spinLong() { spin(1000000) }

//export calledBack
func calledBack(again C.int) {
	// The goroutine's stack moves while C has frames below this.
	descend(100)
	if again > 0 {
		repeat(1, callC)
	} else {
		repeat(1, spinLong)
	}
}

//go:noinline
func callBack(again C.int, done chan bool) {
	C.c_calls_back(again)
	done <- true
}

func onSystemStack() {
	var callers [8]uintptr
	for i := 0; i < 1000; i++ {
		runtime.Callers(0, callers[:])
	}
}

//go:noinline
func grow(done chan bool) {
	descend(200)
	done <- true
}

func readClock() {
	for i := 0; i < 10000; i++ {
		time.Now()
	}
}

// The runtime handles this signal, and does nothing about it.
func signalSelf() {
	for i, pid, tid := 0, os.Getpid(), syscall.Gettid(); i < 100; i++ {
		syscall.Tgkill(pid, tid, syscall.SIGWINCH)
	}
}

func main() {
	phaseMs, _ = strconv.Atoi(os.Args[1])
	repeat(4, split)
	repeat(1, callC)
	done := make(chan bool)
	for again := C.int(0); again < 2; again++ {
		go callBack(again, done)
		<-done
	}
	C.c_starts_thread()
	repeat(1, onSystemStack)
	repeat(1, func() { go grow(done); <-done })
	repeat(1, readClock)
	runtime.LockOSThread()
	repeat(2, signalSelf)
}
