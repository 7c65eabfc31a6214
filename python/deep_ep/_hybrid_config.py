"""The settings that a `HybridEPBuffer` reports. Ferry's calls take their sizes from their tensors."""

import enum
from dataclasses import dataclass


class APP_TOKEN_DATA_TYPE(enum.Enum):
    """The size of a row's elements: two bytes, or one for FP8."""

    UINT16 = 0
    UINT8 = 1


@dataclass
class HybridEpConfigInstance:
    """The sizes that a `HybridEPBuffer` reports. You may set any tuning field too, and Ferry ignores it."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    num_of_ranks_per_node: int = 0
    num_of_nodes: int = 1
    pad_multiple: int = 1
    token_data_type: APP_TOKEN_DATA_TYPE = APP_TOKEN_DATA_TYPE.UINT16
    topk: int = 0  # Megatron passes ids, and not a map, if this field exists

    def is_valid(self, fuse_permute_dispatch: bool = False) -> bool:
        """Returns whether the sizes are positive. The number of tokens may be 0."""
        sizes = self.hidden_dim, self.num_of_experts_per_rank, self.num_of_ranks_per_node, self.num_of_nodes
        return min(sizes) > 0 and self.max_num_of_tokens_per_rank >= 0


@dataclass
class Configurer:
    """The type of `HybridEPBuffer.configurer`.

    Attributes:
        buffer_config: The largest sizes so far.
    """

    buffer_config: HybridEpConfigInstance
