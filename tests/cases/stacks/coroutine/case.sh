# A function runs on a stack that makecontext set up.
# Right: its frames down to the start of that stack, and none from the thread's.
gcc $CFLAGS app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
