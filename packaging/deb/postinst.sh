#!/bin/sh
# An agent that is running goes on with the new program.
set -e
if [ "$1" = configure ] && [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart prof-agent.service
fi
