# The program has musl for its libc, which is built without unwind rules, and spins in a signal handler.
# Right: through the trampoline to the interrupted function and main.
musl-gcc $CFLAGS -static app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
