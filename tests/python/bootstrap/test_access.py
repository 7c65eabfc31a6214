"""Only the job can reach its windows and its rendezvous. Every connection here is to the test's own ranks."""

import contextlib
import os
import random
import secrets
import socket
import stat
import struct
from pathlib import Path

import pytest

import ferry
from support.descriptors import await_address, descriptors_of, sockets_of
from support.ranks import Rank
from support.serving import run_every_style, serving_exchange

pytestmark = pytest.mark.cpu

NOBODY = 65534


def connected(address):
    stray = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    stray.settimeout(20)
    stray.connect(address)
    return stray


def framed(message):
    return struct.pack("=I", len(message)) + message


def assert_dropped(stray):
    with stray, contextlib.suppress(ConnectionResetError):
        assert stray.recv(100) == b""


def pester(address, pid):
    """Returns connections that stay open and silent."""
    before = len(descriptors_of(pid))
    connected(address).close()
    noise = random.Random(0).randbytes(100_000)
    for message in (b"GET / HTTP/1.1\r\n\r\n", *map(framed, (b"", b" 1", b"0" * 32 + b" 1", b"\0", noise))):
        stray = connected(address)
        socket.send_fds(stray, [message], [0, 1, 2])
        assert_dropped(stray)
    silent = [connected(address) for _ in range(200)]
    silent[-1].send(framed(b"half a greeting")[:10])
    assert_dropped(silent.pop(0))
    assert len(descriptors_of(pid)) < before + 70
    return silent


def strays_at_every_listener(me, job):
    """Rank 1 pesters rank 0 while that waits for it: to form the group, to create the exchange, and to admit it."""
    pid = me.share(os.getpid())[0]
    silent = pester(await_address(pid, "ferry-job"), pid) if me.rank == 1 else []
    whole, rounds = me.launched(job, timeout=60), []

    def all_gather(blob):
        rounds.append(whole.all_gather(blob))
        if me.rank == 1 and len(rounds) == 1:  # ahead of its own connection, which rank 0 takes later
            silent.append(connected(await_address(pid, "ferry-")))
            silent.append(connected(await_address(pid, "ferry-")))
            silent[-1].send(framed(b"0" * 32 + b" 1"))
        return rounds[-1]

    with serving_exchange(Rank(ferry.Group(me.rank, 2, all_gather), "cpu")) as ep:
        run_every_style(me, ep)
        ep.mask([0])
        if me.rank == 0:
            with serving_exchange(me.replacing(0, ep.ticket)) as again:
                return run_every_style(me, again)
        silent += pester(await_address(pid, f"ferry-{ep.name}"), pid)
        assert ep.admit() == [0]
        return run_every_style(me, ep)


def test_stray_and_garbled_connections_are_dropped_and_disturb_nothing(newborn):
    newborn.run(2, strays_at_every_listener, secrets.token_hex(16))


def what_is_open(me):
    with serving_exchange(me) as ep:
        unix, every = sockets_of(os.getpid())
        assert set(every) == set(unix)
        assert not any(unix.values())  # nothing listens once the exchange exists
        files = [entry for entry, target in descriptors_of(os.getpid()).items() if "memfd:ferry" in target]
        assert [stat.S_IMODE(entry.stat().st_mode) for entry in files] == [0o600] * me.size
        assert ep.ticket.split()[-1] not in Path("/proc/net/unix").read_text()
        return ep.ticket


def test_an_exchange_has_owner_only_files_no_network_socket_and_a_token_of_its_own(newborn):
    first, second = newborn.run(2, what_is_open), newborn.run(2, what_is_open)
    assert first[0] == first[1] != second[0]


def another_user_knows_the_token(me, job):
    pid = me.share(os.getpid())[0]
    if me.rank == 1:
        address = await_address(pid, "ferry-job")
        os.seteuid(NOBODY)
        stranger = connected(address)
        os.seteuid(0)
        with contextlib.suppress(ConnectionError):
            stranger.send(framed(f"{job}\n{job} of 2 1".encode()))
        assert_dropped(stranger)
    return me.launched(job, timeout=60).all_gather(b"x")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_users_connection_is_dropped_even_with_the_token(newborn):
    assert newborn.run(2, another_user_knows_the_token, secrets.token_hex(16)) == [[b"x", b"x"]] * 2
