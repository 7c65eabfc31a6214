"""What the benchmark needs from each library that it times."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ferry

Run = Callable[[], Any]


@dataclass
class Case:
    """One call of one library, as a user would make it."""

    call: str
    library: str
    run: Run
    is_right: Callable[[Any], bool]
    sms: int | None = None
    bytes_crossed: int | None = None  # by default a row for each token and other rank that it goes to
    window_bytes: int | None = None
    exchange: ferry.Exchange | None = None  # to count what goes over the network

    # Other ways to make the same call, by name. Timing puts the quickest in `run`, and its name in `chosen`.
    variants: dict[str, Run] = field(default_factory=dict)
    chosen: str = ""
