#!/bin/sh
# What the tests for arm64 have prof do in their guest. Each command leaves NAME.out, NAME.err and NAME.status.
# shellcheck disable=SC2016

run() {
    name=$1
    shift
    prof "$@" >"$name.out" 2>"$name.err"
    echo $? >"$name.status"
}

# This prof is not optimised. The programs wait while it builds its tables, so that the kernel gets them in time.
record() {
    name=$1
    shift
    run "$name" record -v -o "$name.data" -F 999 "$@"
}

record plain -e cpu-clock -- ./idle ./plain 200
record signed -e cycles:u -- ./idle ./signed 200
record bare -e cpu-clock:u -- ./idle ./bare 200
record copied --no-bpf -e cpu-clock:u -- ./idle ./signed 200
record go -e cpu-clock:u -- ./idle ./switches 300
run annotate annotate -i signed.data --stdio leaf
run lock lock --json -- ./signed

for build in O0 O2; do
    run "values-$build" trace --json -x "probed-$build" -e 'mix $params' -e 'mix:3 sum' -e 'tally amount' \
        -e 'inspect a->b.c[2] a->tag counter' -e 'to_library%return result=$retval' -- "./probed-$build"
done
run convention trace --json -x convention -e 'many first=%x0:s64 ninth=$arg9:s64' -e 'make_large%return r=$retval' \
    -e 'make_doubles%return r=$retval' -e 'count_down rounds' -e 'jump_away%return r=$retval' -e sdt_test:point -- ./convention
run exclusive probe -n -x convention 'increment+4'
run stacks record -o stacks.data --exec probed-O2 -e scaled -e 'mix%return' -- ./probed-O2 20
run calls trace -e openat -- cat /no-such-file
