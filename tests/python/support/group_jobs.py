"""Programs for the ranks of a launcher: `python -m support.group_jobs JOB FOLDER`.

Each job makes checked round trips, and returns its place in each group that it used. That goes to a file in FOLDER.
"""

import json
import os
import sys
from pathlib import Path

import pytest

import ferry
from support.cases import prove_usable
from support.ranks import Rank


def round_trips(*groups, backend="cpu"):
    """All the exchanges are open at once, and take turns."""
    members = [Rank(group, backend) for group in groups]
    exchanges = [me.exchange() for me in members]
    for seed in (1, 2):
        for me, ep in zip(members, exchanges, strict=True):
            prove_usable(me, ep, seed)
    for ep in exchanges:
        ep.close()
    return [[group.rank, group.size] for group in groups]


def from_env():
    return round_trips(ferry.Group.from_env(), ferry.Group.from_env())


def from_mpi():
    from mpi4py import MPI

    with pytest.raises(TypeError, match="pass an intracommunicator"):
        ferry.Group.from_mpi(MPI.COMM_NULL)
    rank = MPI.COMM_WORLD.rank
    backwards_by_parity = MPI.COMM_WORLD.Split(color=rank % 2, key=-rank)
    return round_trips(ferry.Group.from_mpi(), ferry.Group.from_mpi(backwards_by_parity))


def from_gloo():
    import torch.distributed as dist

    with pytest.raises(ValueError, match="init_process_group first"):
        ferry.Group.from_torch()
    dist.init_process_group("gloo")
    with pytest.raises(TypeError, match="process_group is a list"):
        ferry.Group.from_torch([0, 1])

    groups = [ferry.Group.from_torch()]
    for members in ([0, 2], [1, 2]):
        subgroup = dist.new_group(members)
        if dist.get_rank() in members:
            groups.append(ferry.Group.from_torch(subgroup))
        else:
            with pytest.raises(ValueError, match=f"rank {dist.get_rank()} is not in process_group"):
                ferry.Group.from_torch(subgroup)
    places = round_trips(*groups, backend="torch")

    me = Rank(groups[0], "torch")
    with me.exchange() as ep:
        dist.barrier()
        dist.destroy_process_group()
        prove_usable(me, ep)
    return places


def from_nccl():
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    group = ferry.Group.from_torch()
    # An Exchange of one rank gathers nothing, and this goes through NCCL even then.
    assert group.all_gather(bytes([group.rank])) == [bytes([rank]) for rank in range(group.size)]
    places = round_trips(group, backend="cuda")
    dist.destroy_process_group()
    return places


def rank_one_leaves():
    group = ferry.Group.from_env()
    if group.rank != 1:
        with pytest.raises(ferry.PeerLost, match="rank 1") as caught:
            round_trips(group)
        return caught.value.ranks
    return []


if __name__ == "__main__":
    job, folder = sys.argv[1:]
    result = globals()[job]()
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(result))
