#!/usr/bin/env bash
# Writes the journal files that the tests read. Needs Debian's systemd-journal-remote.
set -euo pipefail
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# entry BOOT MONOTONIC_MILLIS REALTIME_MILLIS FIELD...
entry() {
  printf '__REALTIME_TIMESTAMP=%d\n__MONOTONIC_TIMESTAMP=%d\n' $((1767225600000000 + $3 * 1000)) $(($2 * 1000))
  printf '_BOOT_ID=%032d\n_HOSTNAME=ip-1\n' "$1"
  printf '%s\n' "${@:4}" ''
}

write() {
  /lib/systemd/systemd-journal-remote --output "$work/$1.journal" -
  gzip -9 -n < "$work/$1.journal" > "$1.journal.gz"
}

{
  entry 1 1000 1000 PRIORITY=6 SYSLOG_FACILITY=3 _SYSTEMD_UNIT=kubelet.service 'MESSAGE=kubelet started'
  # Not UTF-8, and long enough to be compressed.
  entry 1 2000 2000 PRIORITY=7 _SYSTEMD_UNIT=containerd.service "MESSAGE=debug "$'\xff'" $(printf 'z%.0s' {1..2000})"
  entry 1 3000 3000 PRIORITY=3 SYSLOG_FACILITY=0 _TRANSPORT=kernel 'MESSAGE=out of memory'
  entry 1 4000 4000 PRIORITY=6 SYSLOG_FACILITY=9 'MESSAGE=cron is left out'
  entry 1 5000 5000 PRIORITY=6 SYSLOG_FACILITY=10 _SYSTEMD_UNIT=sshd.service SYSLOG_IDENTIFIER=sshd SYSLOG_PID=7 \
    'MESSAGE=session opened'
} | write first

{
  entry 1 6000 4500 PRIORITY=6 'MESSAGE=clock set back'
  entry 2 100 9000 PRIORITY=6 'MESSAGE=after a reboot'
} | write second
