#!/bin/sh
# Runs first in a bare machine's new namespaces: plugs it in, mounts its own directories, starts its init.
# Usage: boot.sh NAME HOST-NUMBER DISK LOGS LAB-NETWORK-NAMESPACE PORT
set -eu
name=$1 host=$2 disk=$3 logs=$4 lab=$5 port=$6

echo "$name" >/proc/sys/kernel/hostname
ip -batch - <<END
link set lo up
link add eth0 address 02:00:0a:4d:00:$(printf %02x "$host") type veth peer name $port netns $lab
address add 10.77.0.$host/24 dev eth0
address add fd77::$host/64 dev eth0 nodad
link set eth0 up
route add default via 10.77.0.1
END
nsenter --net="$lab" ip link set "$port" master lab0 up

mount -t proc proc /proc
mount -t overlay -o "lowerdir=/etc,upperdir=$disk/etc,workdir=$disk/overlay" etc /etc
mount -t tmpfs -o mode=755 run /run
mount --bind "$disk/var-lib" /var/lib
mount --bind "$disk/bin" /usr/local/bin
mount --bind "$logs" /var/log
cd /
exec "$disk/init" machine-init
