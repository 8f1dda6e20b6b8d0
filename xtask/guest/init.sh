#!/busybox sh
# shellcheck shell=dash
# The guest's first process: builds a root out of the host's, and runs the command in it.
set -eu
/busybox mkdir /bin /host /root-to-be
/busybox --install -s /bin
for module in /*.ko; do [ ! -e "$module" ] || insmod "$module"; done
mount -t virtiofs -o ro view /host
mount -t tmpfs -o mode=755 root /root-to-be
cd /root-to-be

# /lib is a folder of links, so that the guest's modules can take the place of the host's.
release=$(uname -r)
mkdir -p proc sys dev run tmp boot control "lib/modules/$release"
for path in /host/usr/lib/*; do
    [ "${path##*/}" = modules ] || ln -s "${path#/host}" lib/
done
for path in /host/*; do
    name=${path##*/}
    if [ -e "$name" ]; then
        continue
    elif [ -L "$path" ]; then
        cp -P "$path" .
    elif [ -d "$path" ]; then
        mkdir "$name"
        mount --bind "$path" "$name"
    fi
done
mount --bind "/host${kernel_folder:?}/lib/modules/$release" "lib/modules/$release"
# A checkout may lie in the host's /tmp.
for path in /host/tmp/*; do
    if [ -d "$path" ]; then
        mkdir "${path#/host/}"
        mount --bind "$path" "${path#/host/}"
    fi
done
chmod 1777 tmp

mount -t proc proc proc
mount -t sysfs sys sys
mount -t devtmpfs dev dev
mount -t cgroup2 cgroup sys/fs/cgroup
# The kernel gives cgroups their perf events only once this has been written, as systemd does.
echo +pids >sys/fs/cgroup/cgroup.subtree_control
mount -t bpf bpf sys/fs/bpf
mount -t virtiofs control control
ln -s /proc/self/fd dev/fd
ip link set lo up
hostname guest
cp /busybox run/

# The second serial port is the host's standard output.
stty -F dev/ttyS1 raw
# shellcheck disable=SC2016
exec switch_root . /run/busybox sh -c '
    { /bin/bash /control/command </dev/null 2>&1; echo $? >/control/status; } | /run/busybox cat >/dev/ttyS1
    /run/busybox stty -F /dev/ttyS1 raw
    /run/busybox poweroff -f'
