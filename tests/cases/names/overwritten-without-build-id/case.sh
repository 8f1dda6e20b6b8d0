# Two programs without build-ids run in turn from one file, which is written over in place.
# Right: each has its own names or none, never those of the other.
gcc $CFLAGS -Wl,--build-id=none -Dspin=old_spin -Dinner=old_inner app.c -o old
gcc $CFLAGS -Wl,--build-id=none -Dspin=new_spin -Dinner=new_inner app.c -o new
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- sh -c 'cat old >app; chmod +x app; ./app; cat new >app; ./app'
