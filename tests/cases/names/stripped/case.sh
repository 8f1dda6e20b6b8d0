# A stripped program exports one function, which lies just before the hot one.
# Right: the hot function goes by its address, as one function, and never by its neighbour's name.
gcc $CFLAGS -fno-toplevel-reorder -fno-reorder-functions -rdynamic app.c -o app
nm app | sed -n "s/^0*\(.*\) t hidden$/\1/p" >address
strip app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
