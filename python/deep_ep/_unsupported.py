"""The parts of DeepEP that are not dispatch or combine."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(feature: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        """Raises `NotImplementedError`. Ferry does not have this part of DeepEP."""
        raise NotImplementedError(f"Ferry's deep_ep has no {feature}; {remedy}")

    return refuse


pipeline = unsupported("pipeline send and receive", "use torch.distributed.send and recv")
all_gather = unsupported("all-gather or bucket sessions", "use torch.distributed's collectives")
engram = unsupported("Engram", "use DeepEP for that")
