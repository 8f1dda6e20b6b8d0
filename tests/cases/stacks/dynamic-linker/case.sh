# Each call is bound anew, in the dynamic linker, which keeps its frame in rbx.
# Right: through that frame to the caller.
gcc $CFLAGS -fno-builtin -Wl,-z,lazy app.c -o app
export LD_BIND_NOT=1
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
