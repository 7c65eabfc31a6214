"""Setting up on all ranks or on none."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ferry._runtime.runtime import named
from ferry.errors import Error, InvalidType, Mismatch, PeerRefused
from ferry.group import Group, is_process_group

_LONGEST_REASON = 1000  # a group carries only a few kilobytes
_SAME_MODEL = "load the same checkpoint on every rank, or make random models from the same seed"


def as_group(group: Any, call: str) -> Group:
    if isinstance(group, Group):
        return group
    if is_process_group(group):
        return Group.from_torch(group)
    raise InvalidType(
        f"{call}: group is a {type(group).__name__}; pass a ferry.Group, such as Group.from_env(), "
        "or a torch.distributed process group that this rank is in"
    )


@contextlib.contextmanager
def agreement(group: Group, call: str, cure: str = _SAME_MODEL) -> Iterator[dict[str, Any]]:
    """Raises on every rank if the block raises on any, or if the ranks put different traits into its dict."""
    traits = {"the call": call}
    try:
        yield traits
    except Exception as error:
        with contextlib.suppress(Error):
            group.all_gather(json.dumps({"refusal": f"{type(error).__name__}: {error}"[:_LONGEST_REASON]}).encode())
        if isinstance(error, Error):
            raise named(error, group.rank, call) from None
        raise
    reports = [json.loads(blob) for blob in group.all_gather(json.dumps(traits).encode())]
    if refusing := [rank for rank, report in enumerate(reports) if "refusal" in report]:
        reason = reports[refusing[0]]["refusal"]
        raise PeerRefused(f"rank {group.rank}, {call}: it failed on rank {refusing[0]}, with {reason}", refusing)
    for trait in reports[0]:
        values = [report.get(trait) for report in reports]
        usual = max(values, key=values.count)
        if odd := [rank for rank, value in enumerate(values) if value != usual]:
            raise Mismatch(
                f"rank {group.rank}, {call}: the ranks disagree on {trait}, which is {usual} on rank "
                f"{values.index(usual)} but {values[odd[0]]} on rank {odd[0]}; {cure}",
                odd,
            )
