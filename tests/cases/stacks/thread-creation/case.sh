# A loop starts threads. glibc has no unwind rules for the system call that does it.
# Right: samples inside that call unwind to main.
gcc $CFLAGS -pthread app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
