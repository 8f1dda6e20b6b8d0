# Assembly without unwind rules or a frame pointer is called from code that has a frame pointer.
# Right: every caller. Following the frame pointer would skip one.
gcc $CFLAGS -fno-omit-frame-pointer app.c loop.s -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
