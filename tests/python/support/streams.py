"""Pieces of the races between a call and PyTorch's streams and allocator."""

import contextlib


def side_stream(me):
    import torch

    if not me.on_gpu:
        return contextlib.nullcontext()
    torch.cuda.synchronize()
    return torch.cuda.stream(torch.cuda.Stream())


def overwrite_freed_memory(me):
    """Takes the small blocks that the allocator has free for the current stream. Bytes of all ones are NaN, or -1."""
    import torch

    stream = torch.cuda.current_stream().cuda_stream
    parts = [
        part for part in torch.cuda.memory_snapshot() if (part["stream"], part["segment_type"]) == (stream, "small")
    ]
    free = [block["size"] for part in parts for block in part["blocks"] if block["state"] == "inactive"]
    piece = 1 << 19  # a larger request would go to the pool of large blocks
    sizes = sorted((min(piece, size - at) for size in free for at in range(0, size, piece)), reverse=True)
    return [torch.full((size,), 255, dtype=torch.uint8, device=me.device) for size in sizes]
