# Generated code with a frame pointer runs in an anonymous page.
# Right: a frame without a name, and the native callers above it.
gcc $CFLAGS app.c -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
