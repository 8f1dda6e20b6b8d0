# A loop calls an empty library function through mold's PLT, which has no unwind table.
# Right: samples in the stub are named empty@plt and unwind to the caller.
gcc $CFLAGS -shared -fPIC empty.c -o libempty.so
gcc $CFLAGS -fuse-ld=mold app.c -L. -lempty -Wl,-rpath,"$PWD" -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
