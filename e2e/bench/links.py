"""Hosts behind slow links: a network namespace for each, on one bridge.

A delay takes Debian's vde-switch and vde-wirefilter, since not every kernel has netem.
"""

import subprocess
from functools import partial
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
