"""Several hosts on this machine: network namespaces on one switch, which last only as long as the test."""

import contextlib
import ctypes
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

_AS_ROOT = os.geteuid() == 0


def _inside(pid):
    return ["nsenter", f"--target={pid}", "--net", "--uts", *([] if _AS_ROOT else ["--user", "--preserve-credentials"])]


def _run_lines(pid, program, *lines):
    subprocess.run([*_inside(pid), program, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@dataclass(frozen=True)
class Hosts:
    """Host n is "host<n>", with the address 10.77.0.<n + 1> on its eth0."""

    switch: int
    pids: list

    def command_on(self, host, *command):
        return [*_inside(self.pids[host]), *command]

    def move_to(self, host):
        """For a process with one thread, and for good."""
        for kind in ["user"] * (not _AS_ROOT) + ["net", "uts"]:
            with open(f"/proc/{self.pids[host]}/ns/{kind}") as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0
        socket.sethostname(f"host{host}")
        os.environ["FERRY_NIC"] = "eth0"

    def part(self, *hosts, apart=True):
        """Packets between these vanish, and no host is told."""
        _run_lines(self.switch, "bridge", *(f"link set dev port{n} isolated {'on' if apart else 'off'}" for n in hosts))

    def limit(self, rate, only=None):
        """Of what the hosts send."""
        for pid in self.pids if only is None else [self.pids[host] for host in only]:
            _run_lines(pid, "tc", f"qdisc replace dev eth0 root tbf rate {rate} burst 256k latency 100ms")

    def bytes_sent(self):
        """By all hosts, as their interfaces count."""
        tables = [Path(f"/proc/{pid}/net/dev").read_text() for pid in self.pids]
        return sum(int(table.partition("eth0:")[2].split()[8]) for table in tables)


@contextlib.contextmanager
def hosts_on_a_switch(count):
    with contextlib.ExitStack() as stack:

        def hold_namespace(*prefix):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(
                subprocess.Popen([*prefix, "--net", "--uts", "sh", "-c", "echo; cat"], **pipes)
            )
            assert holder.stdout.readline(), "this test needs Linux namespaces: root, or unprivileged user namespaces"
            return holder.pid

        switch = hold_namespace("unshare", *([] if _AS_ROOT else ["--map-root-user"]))
        hosts = Hosts(switch, [hold_namespace(*_inside(switch), "unshare") for _ in range(count)])
        _run_lines(switch, "ip", "link add name switch up type bridge")
        for n, pid in enumerate(hosts.pids):
            _run_lines(switch, "ip", f"link add name port{n} up master switch type veth peer name eth0 netns {pid}")
            # Each also has a bridge with the same address, as Docker gives it.
            bridge = "link add name docker0 up type bridge", "address add 172.17.0.1/16 dev docker0"
            own = f"address add 10.77.0.{n + 1}/24 dev eth0", "link set eth0 up", "link set lo up"
            _run_lines(pid, "ip", *bridge, *own)
        yield hosts
