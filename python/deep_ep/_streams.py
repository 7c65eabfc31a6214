"""PyTorch's streams, by calls that cost less than its public ones."""

import collections
import functools
from typing import Any

import torch

Stream = torch.cuda.Stream

_record = getattr(torch._C._CudaEventBase, "record", torch.cuda.Event.record)
wait = getattr(torch._C._CudaEventBase, "wait", torch.cuda.Event.wait)


def has_gpu() -> bool:
    return torch.cuda.is_available()


@functools.cache
def _stream_object(stream_id: int, device_index: int, device_type: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)  # type: ignore[no-untyped-call]


def current_stream(cuda_index: int) -> Stream:
    return _stream_object(*torch._C._cuda_getCurrentStream(cuda_index))


def set_stream(stream: Any) -> None:
    torch._C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)


def new_communication_stream(cuda_index: int) -> Stream:
    return Stream(cuda_index, priority=-1)  # type: ignore[no-untyped-call]


@functools.cache
def shared_communication_stream(cuda_index: int) -> Stream:
    return new_communication_stream(cuda_index)


_spare_events: dict[int, list[torch.cuda.Event]] = collections.defaultdict(list)


def mark(stream: Stream) -> torch.cuda.Event:
    spare = _spare_events[stream.device_index]
    event = spare.pop() if spare else torch.cuda.Event()  # type: ignore[no-untyped-call]
    _record(event, stream)
    return event


def recycle(event: torch.cuda.Event, cuda_index: int) -> None:
    """Making an event costs more than recording one. Waits that are queued already keep the old mark."""
    _spare_events[cuda_index].append(event)


def order(earlier: Stream, later: Stream) -> None:
    event = mark(earlier)
    wait(event, later)
    recycle(event, earlier.device_index)
