"""DeepEP keeps NCCL communicators of its own. Ferry needs none."""

from deep_ep._unsupported import unsupported

get_nccl_comm_handle = unsupported("NCCL communicator", "pass the process group to a buffer")


class NCCLCommHandle:
    """Raises `NotImplementedError`. Pass the process group to a buffer instead."""

    __init__ = get_nccl_comm_handle


def destroy_all_managed_nccl_comm() -> None:
    """Does nothing, because Ferry creates no NCCL communicator."""
