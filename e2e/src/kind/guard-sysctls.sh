#!/bin/sh
# Runs a command with private copies of the kernel settings that the kubelet, systemd and dockerd
# write. These have no namespace, so the real ones belong to the host.
set -eu
mkdir -p /run/sysctl-copies
for setting in kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes \
  vm/overcommit_memory vm/panic_on_oom fs/file-max fs/nr_open; do
  copy=/run/sysctl-copies/${setting##*/}
  cat "/proc/sys/$setting" >"$copy"
  mount --bind "$copy" "/proc/sys/$setting"
done
exec "$@"
