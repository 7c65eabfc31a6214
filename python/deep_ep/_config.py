"""The tuning of DeepEP's first API, of which Ferry takes only the number of SMs."""

from deep_ep._sizes import NODE_RANKS, RING_BYTES, normal_bytes
from deep_ep._tensors import count


def nodes_of(ranks: int) -> int:
    """A node is eight consecutive ranks, whatever the hardware. Other numbers of ranks count as one node."""
    return ranks // NODE_RANKS if ranks % NODE_RANKS == 0 else 1


class Config:
    """The tuning of `Buffer.dispatch` and `Buffer.combine`.

    A handle that was made under one `Config` works under any other.

    Args:
        num_sms: The most SMs that a call uses. Ferry ignores the other arguments.
    """

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self.num_sms = count("num_sms", num_sms)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns a `num_nvl_bytes` that lets peers write a dispatch's rows directly into its output.

        That is 8 MiB, and for up to 8 ranks also an arena of `num_ranks * 4096 * hidden_bytes`, which holds one output
        of 4096 tokens a rank. Pass twice the hint to hold the experts' results too. The size only affects speed: a call
        of any size works in a buffer of any size.

        Args:
            hidden_bytes: The size of one row in bytes.
            num_ranks: The size of the group.
        """
        return normal_bytes(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns 0 for up to 8 ranks, and 8 MiB for more. Normal-mode calls work with any `num_rdma_bytes`."""
        return 0 if num_ranks <= NODE_RANKS else RING_BYTES
