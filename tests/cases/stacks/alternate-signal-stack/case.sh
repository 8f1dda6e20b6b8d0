# A signal handler spins on a stack of its own, in the heap.
# Right: through the trampoline onto the thread's stack. Only the first samples, which are copied, may end there.
gcc $CFLAGS app.c -o app
# This caches the kernel's symbols. While the recorder reads them for the first time, all stacks are copied.
$PROF record -q -e cpu-clock -F 999 -o first.data -- dd if=/dev/zero of=/dev/null bs=1M count=500 status=none
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
