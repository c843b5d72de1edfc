"""Two stand-in hosts on one machine: network namespaces joined by a veth pair, in a user namespace of our own."""

import os
import subprocess
import sys

from pyroute2 import IPRoute

NEAR, FAR = "10.200.0.1", "10.200.0.2"


def enter():
    """Run this script again inside a fresh network namespace, which has nothing but loopback."""
    if "TORCHRL_VLLM_NAMESPACE" not in os.environ:
        os.environ["TORCHRL_VLLM_NAMESPACE"] = "1"
        os.execvp("unshare", ["unshare", "-rn", sys.executable, *sys.argv])
    _up("lo")


def _up(name, address=None):
    with IPRoute() as ip:
        [index] = ip.link_lookup(ifname=name)
        if address:
            ip.addr("add", index=index, address=address, prefixlen=24)
        ip.link("set", index=index, state="up")


def start_far(arguments, hide=()):
    """Run Python on the far host. It has its own processes, /dev/shm, and empty folders in place of ``hide``."""
    mounts = "".join(f"mount -t tmpfs none {folder} && " for folder in ("/dev/shm", *hide))
    isolate = ["unshare", "--net", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*isolate, "sh", "-c", f'{mounts}echo && exec "$@"', "sh", sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    with IPRoute() as ip:
        ip.link("add", ifname="near", kind="veth", peer={"ifname": "far", "net_ns_pid": process.pid})
    _up("near", NEAR)
    print(file=process.stdin, flush=True)
    return process


def arrive_far():
    """The far host's first call."""
    sys.stdin.readline()
    _up("lo")
    _up("far", FAR)


def limit(name, rate):
    """Shape what leaves an interface, to ``rate`` such as ``1000mbit``; None lifts the limit. Needs ``tc``."""
    change = ["add", "dev", name, "root", "tbf", "rate", rate, "burst", "512kb", "limit", "2mb"]
    subprocess.run(["tc", "qdisc", *(change if rate else ["del", "dev", name, "root"])], check=True)


def bytes_sent(name):
    with IPRoute() as ip:
        return ip.get_links(ifname=name)[0].get_attr("IFLA_STATS64")["tx_bytes"]
