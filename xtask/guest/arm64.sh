#!/bin/bash
# Runs FOLDER/run.sh in an arm64 guest, and brings back what it leaves in that folder: arm64.sh FOLDER.
# ARM64_GUEST is where `cargo xtask` has put the kernel, and a root with prof and busybox.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -r "$1" "$scratch/work"
cp "${ARM64_GUEST:?}/root.cpio" "$scratch/initrd"
(cd "$scratch" && find work | cpio --quiet -o -H newc >>initrd)
truncate -s 1G "$scratch/disk"
# QEMU's own way to sign pointers is many times faster than the architecture's.
# The guest's time is a count of its instructions, so this machine's speed and load change no result.
timeout --foreground 900 qemu-system-aarch64 -M virt -icount shift=1,sleep=off -cpu max,pauth-impdef=on,sve=off -smp 1 -m 2G \
    -nodefaults -nic none -display none -no-reboot -serial "file:$scratch/console" \
    -drive "file=$scratch/disk,format=raw,if=none,id=disk,cache=unsafe" -device virtio-blk-device,drive=disk \
    -kernel "$ARM64_GUEST/kernel" -initrd "$scratch/initrd" -append 'console=ttyAMA0 quiet panic=-1 cryptomgr.notests' </dev/null
tar -xmf "$scratch/disk" -C "$1"
[ -e "$1/status" ] || { echo "the arm64 guest failed:"; cat "$scratch/console"; exit 125; } >&2
cat "$1/output"
exit "$(cat "$1/status")"
