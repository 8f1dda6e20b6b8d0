#!/bin/bash
# A busy host, until it is killed: PostgreSQL under load, Python, and a build that starts thousands of processes.
# It runs as root in an empty folder, and makes the file `ready` when all three are going.
set -euo pipefail

postgres() {
    PATH=$(echo /usr/lib/postgresql/*/bin):$PATH PGHOST=$PWD/db \
        setpriv --reuid postgres --regid postgres --clear-groups "$@"
}

install -d -o postgres db
postgres initdb --auth trust --no-sync db >/dev/null
postgres postgres -D db -c listen_addresses= -c fsync=off -c max_wal_size=200MB -k "$PWD/db" 2>db.log &
until postgres pg_isready -q; do sleep 0.2; done
postgres pgbench -qi postgres 2>/dev/null
postgres pgbench -c 4 -T 1000000 postgres &>/dev/null &

python3 -c '
import json, re, zlib
rows = [{"id": n, "name": f"row {n}", "tags": list(range(n % 20))} for n in range(2000)]
while True:
    text = json.dumps(rows)
    zlib.compress(text.encode())
    rows = sorted(json.loads(text), key=lambda row: re.sub(r"\d", "x", row["name"]))
' &

touch ready
for ((round = 0; ; round++)); do
    printf '#include <stdio.h>\nint main(void) { return printf("%%d", %d) < 0; }\n' "$round" >new.c
    gcc -O2 new.c -o new
    ./new | sed s/1/2/ | sort >/dev/null
    rm new
done
