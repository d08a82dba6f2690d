"""Several hosts on one machine."""

import contextlib
import os
import signal
import subprocess
import uuid

import pytest

from launching import TORCHRUN


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout


def kill_all_in(host):
    for pid in ip("netns", "pids", host[-1]).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def namespaces(count):
    names = [f"dlrt-{uuid.uuid4().hex[:8]}" for _ in range(count)]
    with contextlib.ExitStack() as made:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need iproute2 and root")
            made.callback(ip, "netns", "delete", name)
            made.callback(kill_all_in, [name])
        yield names


@contextlib.contextmanager
def hosts_on_a_switch(count):
    """As `two_hosts`, with the addresses 192.0.2.1 and on."""
    with namespaces(count + 1) as (switch, *names):
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for number, name in enumerate(names, 1):
            port = f"port{number}"
            ip("-n", name, "link", "add", "ens6", "type", "veth", "peer", port, "netns", switch)
            ip("-n", switch, "link", "set", port, "master", "switch", "up")
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "ens6")
            for interface in ("lo", "ens6"):
                ip("-n", name, "link", "set", interface, "up")
        yield [["ip", "netns", "exec", name] for name in names]


@contextlib.contextmanager
def two_hosts():
    """For each of two network namespaces, what runs a command in it."""
    with namespaces(2) as names:
        for name in names:
            ip("-n", name, "link", "add", "docker0", "type", "veth", "peer", "name", "veth0")
            ip("-n", name, "address", "add", "172.17.0.1/16", "dev", "docker0")
        cable = "ens6", "type", "veth", "peer", "name", "ens6", "netns", names[1]
        ip("-n", names[0], "link", "add", *cable)
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "ens6")
            for interface in ("lo", "docker0", "veth0", "ens6"):
                ip("-n", name, "link", "set", interface, "up")
        yield [["ip", "netns", "exec", name] for name in names]


def by_torchrun(hosts, script):
    options = "--nnodes=2", "--master-addr=192.0.2.1", "--local-addr=192.0.2.1"
    return [
        [*host, *TORCHRUN, *options, f"--node-rank={i}", *script] for i, host in enumerate(hosts)
    ]
