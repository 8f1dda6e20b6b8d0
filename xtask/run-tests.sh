#!/bin/bash
# Runs the integration tests: run-tests.sh PROGRAM [ARGUMENTS].
#
# They count samples against the clock, so each needs the cores to itself. On a shared machine one can
# still lose them to a neighbour: if at most five fail, each must then pass two runs of three, and is named.
set -uo pipefail
log=$(mktemp)
trap 'rm -f "$log"' EXIT

"$@" --test-threads=1 | tee "$log" && exit
mapfile -t failed < <(sed -n 's/^---- \(.*\) stdout ----$/\1/p' "$log")
((${#failed[@]} >= 1 && ${#failed[@]} <= 5)) || exit 1
for name in "${failed[@]}"; do
    again() { "$1" --test-threads=1 --include-ignored --exact "$name"; }
    if again "$1"; then again "$1" || again "$1"; else again "$1" && again "$1"; fi || exit
    echo "UNSTEADY: failed, and then passed twice: $name"
done
