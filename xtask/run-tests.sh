#!/bin/bash
# Runs the integration tests: run-tests.sh PROGRAM [ARGUMENTS].
#
# They count samples against the clock, so each needs the cores to itself. On a shared machine one can
# still lose them to a neighbour: if at most three fail, each must then pass twice in a row, and is named.
set -uo pipefail
log=$(mktemp)
trap 'rm -f "$log"' EXIT

"$@" --test-threads=1 | tee "$log" && exit
mapfile -t failed < <(sed -n 's/^---- \(.*\) stdout ----$/\1/p' "$log")
((${#failed[@]} >= 1 && ${#failed[@]} <= 3)) || exit 1
for _ in 1 2; do
    "$1" --test-threads=1 --include-ignored --exact "${failed[@]}" || exit
done
echo "UNSTEADY: failed once, and then passed twice: ${failed[*]}"
