# A stripped program has frame pointers, and no unwind rules of its own.
# Right: as many frames as it has calls.
gcc $CFLAGS -g0 -s -fno-omit-frame-pointer -fno-asynchronous-unwind-tables app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
