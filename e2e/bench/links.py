"""Hosts behind slow links: a network namespace for each, on one bridge.

A delay takes Debian's vde-switch and vde-wirefilter, since not every kernel has netem.
"""

import fcntl
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Process
from pathlib import Path

from common import until

KINDS = ["1gbit", "1ms"]
ENV = {"MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": "eth0"}
LIMIT = "root tbf rate 1gbit burst 128k latency 20ms"


def shell(script: str) -> None:
    nothing = subprocess.DEVNULL
    subprocess.run(["sh", "-ec", script], check=True, stdin=nothing, stdout=nothing)


def exists(device: str) -> bool:
    return f"{device}:" in Path("/proc/net/dev").read_text()


def make(kind: str, count: int, scratch: Path) -> list[str]:
    """For each host, the words that run a command on it. All go with this process's namespaces."""
    shell("mount -t tmpfs tmpfs /run; ip link add switch up type bridge")
    hosts = []
    for host in range(count):
        near, far, enter = f"near{host}", f"far{host}", f"ip netns exec host{host}"
        if kind == "1gbit":
            shell(f"ip link add {near} type veth peer {far}; tc qdisc add dev {near} {LIMIT}")
        else:
            # A packet crosses two links on its way from host to host, and the first delays it.
            hub = scratch / f"hub{host}"
            shell(f"vde_switch --daemon --hub --tap {far} --sock {hub}")
            shell(f"setsid -f sh -c 'sleep infinity | wirefilter -v {hub}:tap://{near} -d LR1'")
            until(partial(exists, near))
        shell(f"""
            ip netns add host{host}; ip link set {near} master switch up
            ip link set {far} netns host{host} name eth0
            {enter} ip address add 10.0.0.{host + 1}/24 dev eth0
            {enter} ip link set eth0 up; {enter} ip link set lo up
        """)
        if kind == "1gbit":
            shell(f"{enter} tc qdisc add dev eth0 {LIMIT}")
        hosts.append(enter)
    return hosts


@contextmanager
def delayed_loopback(seconds: float) -> Iterator[None]:
    """Sends this namespace's loopback traffic out of a device that hands it back late."""
    set_interface, tunnel_of_bare_packets = 0x400454CA, 0x1001
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, set_interface, struct.pack("16sH22x", b"slow", tunnel_of_bare_packets))
    shell("""
        ip link set slow up mtu 65535 txqueuelen 10000
        cd /proc/sys/net/ipv4/conf/slow; echo 1 > route_localnet; echo 1 > accept_local
        ip route add default dev slow src 127.0.0.1 table 100
        ip rule add pref 2 lookup local; ip rule del pref 0; ip rule add pref 1 iif lo lookup 100
    """)
    mirror = Process(target=reflect, args=(device, seconds))
    mirror.start()
    try:
        yield
    finally:
        mirror.kill()
        shell("ip rule del pref 1; ip link del slow")
        os.close(device)


def reflect(device: int, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        if select.select([device], [], [], wait)[0]:
            held.append((time.monotonic() + seconds, os.read(device, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])
