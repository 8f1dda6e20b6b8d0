# A loop throws and catches, so it runs in the C++ runtime's own unwinder.
# Right: the stack that threw, except while the runtime overwrites its own return address.
g++ $CFLAGS app.cc -o app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
