# The .dwo file of a program has been packed into a .dwp file, and is gone.
# Right: the inlined frames of an ordinary -g build.
gcc $CFLAGS -gdwarf-4 -gsplit-dwarf -c app.c
gcc app.o -o app
dwp -e app
rm app.dwo
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
