import contextlib
import gc
import re
import resource
from pathlib import Path


def bytes_resident(me):
    """In use on the ranks' cards, or allocated to the windows that any rank maps, which only root may ask."""
    me.barrier()
    if me.on_gpu:
        import torch

        gc.collect()
        torch.cuda.empty_cache()  # or a capture would, at another time
        me.barrier()
        free, total = torch.cuda.mem_get_info()
        return sum(dict(me.share((me.device, total - free))).values())
    maps = re.findall(r"^(\S+) .* (\d+) +/memfd:ferry-window", Path("/proc/self/maps").read_text(), re.M)
    own = {inode: Path("/proc/self/map_files", span).stat().st_blocks * 512 for span, inode in maps}
    return sum({inode: size for each in me.share(own) for inode, size in each.items()}.values())


@contextlib.contextmanager
def lacking_memory(lacks):
    """Leaves this process 32 MiB of address space."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20), limits[1]) if lacks else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
