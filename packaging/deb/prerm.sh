#!/bin/sh
# The agent's recordings stay.
set -e
if [ "$1" = remove ] && [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    systemctl disable --now prof-agent.service
fi
