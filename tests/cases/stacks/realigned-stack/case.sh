# A function with both alloca and an over-aligned local finds its caller through memory.
# Right: the whole stack, also in the caller, whose frame pointer it must restore.
gcc $CFLAGS app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
