"""What a container runtime does to a process. None of it can be undone, so use it in processes of one test's own."""

import ctypes
import os
import signal
from pathlib import Path

MOUNTS, HOST_NAME, PIDS, NETWORK = 0x20000, 0x4000000, 0x20000000, 0x40000000
_USERS = 0x10000000

READ_ONLY = 1
_NO_SETUID_DEVICES_OR_PROGRAMS, _RECURSIVELY_PRIVATE = 0xE, 0x44000
_SET_DEATH_SIGNAL, _SET_DUMPABLE = 1, 4
_CAPABILITIES_VERSION, _DOCKER_CAPABILITIES = 0x20080522, 0xA80425FB

_libc = ctypes.CDLL(None, use_errno=True)


def _require(result, action):
    assert result == 0, (
        f"cannot {action}: {os.strerror(ctypes.get_errno())}. This test needs Linux namespaces; "
        "run it as root with CAP_SYS_ADMIN, or allow unprivileged user namespaces"
    )


def unshare(kinds):
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(kinds) != 0:  # anyone may, in a user namespace of their own
        _require(_libc.unshare(_USERS | kinds), "make namespaces")
        for name, line in [("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")]:
            Path("/proc/self", name).write_text(line)
    if kinds & MOUNTS:
        _require(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVELY_PRIVATE), None), "make mounts private")


def mount(kind, folder, flags=0, options=""):
    flags = ctypes.c_ulong(flags | _NO_SETUID_DEVICES_OR_PROGRAMS)
    _require(_libc.mount(kind.encode(), folder.encode(), kind.encode(), flags, options.encode()), f"mount {folder}")


def _go_on_in_a_child():
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    _require(_libc.prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL)), "follow the parent's death")


def enter_pid_namespace():
    """Returns as pid 2, because pid 1 ignores signals from its own namespace."""
    unshare(PIDS | MOUNTS)
    _go_on_in_a_child()
    mount("proc", "/proc")  # CUDA looks up its threads there
    _go_on_in_a_child()


def forbid_tracing():
    """Keeps only the capabilities that Docker gives by default, which leave out tracing and administration."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    _require(_libc.capget(header, sets), "read capabilities")
    sets[:] = [each & _DOCKER_CAPABILITIES for each in sets[:3]] + [0] * 3
    _require(_libc.capset(header, sets), "drop capabilities")
    _require(_libc.prctl(_SET_DUMPABLE, ctypes.c_ulong(0)), "refuse tracers")
