#!/bin/busybox sh
# shellcheck shell=dash
# The arm64 guest's first process: runs /work/run.sh, and writes that folder to the disk.
set -eu
/bin/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
cd /work
status=0
PATH=/bin HOME=/tmp sh run.sh </dev/null >output 2>&1 || status=$?
echo "$status" >status
tar -c . | dd of=/dev/vda bs=1M conv=fsync
poweroff -f
