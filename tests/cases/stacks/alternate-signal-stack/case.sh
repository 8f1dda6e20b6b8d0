# A signal handler spins on a stack of its own, in the heap.
# Right: through the trampoline onto the thread's stack. Only the first samples, which are copied, may end there.
gcc $CFLAGS app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
