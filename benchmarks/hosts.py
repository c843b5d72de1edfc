"""Stand-in hosts on one machine: network namespaces joined by veth pairs, in a user namespace of our own."""

import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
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


class Cluster(contextlib.ExitStack):
    """Hosts on one bridge. This process is on it too, at ``address``."""

    address = "10.201.0.254"

    def __init__(self):
        super().__init__()
        self._numbers = itertools.count(1)
        with IPRoute() as ip:
            ip.link("add", ifname="bridge", kind="bridge")
        _up("bridge", self.address)

    def host(self, isolated=True):
        host = Host(next(self._numbers), isolated)
        self.callback(host.close)
        return host

    def trainer(self, count):
        """Hosts that are the ranks of one process group."""
        from torchrl_vllm.net.channel import reserved_port

        ranks = [self.host() for _ in range(count)]
        with reserved_port() as port:  # Free here, and so on a host where nothing runs yet.
            calls = [h.call("join", ranks[0].address, port, i, count) for i, h in enumerate(ranks)]
        for joining in calls:
            joining.result(300)
        return ranks


class Host:
    """A process with a network and a /dev/shm of its own. It runs the functions of ``roles.py`` on request."""

    def __init__(self, number, isolated):
        self.address, self._port = f"10.201.0.{number}" if isolated else "127.0.0.1", f"port{number}"
        shell = ["sh", "-c", 'mount -t tmpfs none /dev/shm && echo && exec "$@"', "sh"]
        command = [sys.executable, str(Path(__file__).with_name("roles.py")), self.address]
        isolate = ["unshare", *["--net"] * isolated, "--mount", "--ipc"]
        self.process = subprocess.Popen(
            [*isolate, *shell, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.process.stdout.readline()
        self._calls = ThreadPoolExecutor(1)
        if isolated:
            with IPRoute() as ip:
                ip.link(
                    "add",
                    ifname=self._port,
                    kind="veth",
                    peer={"ifname": "eth0", "net_ns_pid": self.process.pid},
                )
                ip.link(
                    "set",
                    index=ip.link_lookup(ifname=self._port)[0],
                    master=ip.link_lookup(ifname="bridge")[0],
                )
            _up(self._port)
            self.call("plug_in")

    def call(self, name, *arguments, **options):
        """Returns a future."""

        def run():
            pickle.dump((name, arguments, options), self.process.stdin)
            self.process.stdin.flush()
            result, error = pickle.load(self.process.stdout)
            if error:
                raise RuntimeError(f"On {self.address}: {error}")
            return result

        return self._calls.submit(run)

    def shape(self, rate):
        """Both directions."""
        limit(self._port, rate)
        self.call("limit", "eth0", rate).result()

    @property
    def traffic(self):
        """The bytes that it has sent, and received."""
        with IPRoute() as ip:
            counters = ip.get_links(ifname=self._port)[0].get_attr("IFLA_STATS64")
        return counters["rx_bytes"], counters["tx_bytes"]

    def signal(self, number):
        """To every process of the host."""
        with contextlib.suppress(psutil.NoSuchProcess):
            main = psutil.Process(self.process.pid)
            for process in (*main.children(recursive=True), main):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def close(self):
        if self.process.poll() is None:
            self.signal(signal.SIGCONT)
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.process.stdin.close()
                self.process.wait(20)
            self.signal(signal.SIGKILL)
        self.process.wait()
        self._calls.shutdown()


def everywhere(hosts, name, *arguments, **options):
    return [future.result(900) for future in [host.call(name, *arguments, **options) for host in hosts]]
