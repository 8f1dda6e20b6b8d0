# shellcheck shell=bash
# What the scripts of the agent's tests share. `group` is the folder of a cgroup of their own.

# Runs a command in a cgroup below that.
within() {
    mkdir -p "${group:?}/$1"
    sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$group/$1" "${@:2}"
}

await() {
    # In a guest, each look takes time from what it waits for.
    local pause=${GUEST_KERNEL:+0.5}
    for _ in $(seq 2400); do
        if eval "$1"; then return; fi
        kill -0 "${agent:-$$}" || break
        sleep "${pause:-0.05}"
    done
    echo "never: $1" >&2
    cat ./*log >&2
    return 1
}

# Unless the flags say otherwise, nothing lowers its rate.
start() {
    rm -f log
    prof agent --dir d --cgroup "$group" --interval 1 --max-cpu 100 --metrics 127.0.0.1:0 "$@" 2>log &
    agent=$!
    await 'grep -qs "recording into" log'
}

stop() {
    kill "$agent"
    wait "$agent"
    cat log >&2
}

# All of them, from the agent that writes this log.
metrics() {
    local port
    port=$(sed -n 's|.*serving http://127.0.0.1:\([0-9]*\)/.*|\1|p' "${1:-log}")
    exec 9<>"/dev/tcp/127.0.0.1/$port"
    printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n' >&9
    cat <&9
    exec 9<&-
}

# The whole part of one's value.
metric() {
    metrics "${2:-log}" | awk -v name="prof_$1" '$1 == name { print int($2) }'
}
