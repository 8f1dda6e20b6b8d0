# A stripped program's debug file has sections that zstd has packed, and no build-id.
# Right: it is found by its link and checksum, and gives the inlined frames.
gcc $CFLAGS -Wl,--build-id=none app.c -o app
mkdir .debug
objcopy --only-keep-debug --compress-debug-sections=zstd app .debug/app.debug
objcopy --strip-all --add-gnu-debuglink=.debug/app.debug app
$PROF record $PROF_RECORD_FLAGS -e cpu-clock -F 999 -o perf.data -- ./app
