"""The tuning of DeepEP's first API, of which Ferry takes only the number of SMs."""

from deep_ep._sizes import NODE_RANKS, RING_BYTES, normal_bytes
from deep_ep._tensors import count


def nodes_of(ranks: int) -> int:
    """A node is eight consecutive ranks, whatever the hardware. Other numbers of ranks count as one node."""
    return ranks // NODE_RANKS if ranks % NODE_RANKS == 0 else 1


class Config:
    """`num_sms` is a ceiling. The other arguments change nothing."""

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
        """Room for a dispatch's rows to come from the arena. A call of any size works in a buffer of any size."""
        return normal_bytes(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0 if num_ranks <= NODE_RANKS else RING_BYTES
