"""What `ferry doctor --join` makes of its measurements."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ferry import _native
from ferry.cli.cluster_probe import PathFacts, RankFacts
from ferry.cli.findings import Finding

_Item = TypeVar("_Item")

_MOST_LISTED = 8

# A path is slow under this share of what its ports give, or of the median where they do not say.
_LEAST_SHARE = 0.5

# A round trip is slow beyond this. It includes the waking of a thread at each end.
_MOST_US = {"RDMA": 200, "TCP": 1000}


def judge_cluster(ranks: list[RankFacts], paths: list[PathFacts], on_gpu: bool) -> Iterator[Finding]:
    yield from _nodes(ranks)
    if wrong := [path for path in paths if not path.is_correct]:
        yield Finding("rows", "broken", f"wrong on {_listed(wrong, lambda path: _name(path, ranks))}")
    else:
        yield Finding("rows", "ok", f"right on all {len(paths)} paths")
    local = [path for path in paths if ranks[path.source].node == ranks[path.target].node]
    remote = [path for path in paths if ranks[path.source].node != ranks[path.target].node]
    if local:
        yield _bandwidth("bandwidth within nodes", local, ranks, {})
    if not remote:
        return
    yield _transport(ranks)
    if on_gpu:
        staged = next((rank.why_staged for rank in ranks if not rank.uses_gpudirect), None)
        detail = "the NICs read and write the GPUs' memory" if staged is None else f"not used, because {staged}"
        yield Finding("GPUDirect", "ok" if staged is None else "absent", detail)
    yield _locked_memory(ranks)
    yield _cores(ranks, _native.cores_across_nodes(on_gpu))
    yield _bandwidth("bandwidth between nodes", remote, ranks, _shares_of_ports(ranks))
    yield _latency(remote, ranks)


def _listed(items: Sequence[_Item], describe: Callable[[_Item], str]) -> str:
    more = f"; and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(describe(item) for item in items[:_MOST_LISTED]) + more


def _name(path: PathFacts, ranks: list[RankFacts]) -> str:
    ends = ranks[path.source], ranks[path.target]
    has_nics = ends[0].node != ends[1].node
    return " to ".join(f"rank {end.rank} ({end.host}{f' {end.nic}' if has_nics else ''})" for end in ends)


def _nodes(ranks: list[RankFacts]) -> Iterator[Finding]:
    for node in sorted({rank.node for rank in ranks}):
        members = [rank for rank in ranks if rank.node == node]
        hosts = ", ".join(dict.fromkeys(rank.host for rank in members))
        nics = [f"{rank.rank} on {rank.nic}" if rank.nic else str(rank.rank) for rank in members]
        yield Finding(f"node {node}", "ok", f"{hosts}: rank{'s' * (len(nics) > 1)} {', '.join(nics)}")


def _transport(ranks: list[RankFacts]) -> Finding:
    rates = " or ".join(f"{gbps} Gb/s" for gbps in sorted({rank.nic_gbps for rank in ranks} - {0}))
    ports = f", on ports of {rates}" if rates else ""
    if all(rank.is_rdma for rank in ranks):
        return Finding("RDMA", "ok", f"all ranks use it{ports}")
    return Finding("RDMA", "absent", f"rows go over TCP{ports}; `ferry doctor` on a host says why")


def _locked_memory(ranks: list[RankFacts]) -> Finding:
    limits = [(rank.locked_bytes, rank.host) for rank in ranks if rank.locked_bytes is not None]
    if not limits:
        return Finding("locked memory", "ok", "no limit")
    least, host = min(limits)
    use = "which was enough for one exchange" if ranks[0].is_rdma else "and TCP needs none"
    return Finding("locked memory", "ok", f"the lowest limit is {least / 2**20:g} MiB, on {host}, {use}")


def _cores(ranks: list[RankFacts], needed: int) -> Finding:
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank.host].append(rank)
    lacks = []
    for host, members in by_host.items():
        fewest, cores = min(members, key=lambda rank: len(rank.cores)), set().union(*(rank.cores for rank in members))
        if len(fewest.cores) < needed:
            lacks.append(f"rank {fewest.rank} on {host} has {len(fewest.cores)}")
        elif len(cores) < needed * len(members):
            lacks.append(f"the {len(members)} ranks on {host} have {len(cores)} in all")
    if not lacks:
        return Finding("cores", "ok", f"at least {needed} for each rank")
    cure = f"as with `srun --cpus-per-task {needed}`"
    return Finding("cores", "slow", f"{_listed(lacks, str)}. Give each rank {needed}, {cure}")


def _shares_of_ports(ranks: list[RankFacts]) -> dict[int, float]:
    """In GB/s, for each rank whose port has a rate. The ranks on a port may all send at once."""
    users = Counter((rank.host, rank.nic) for rank in ranks)
    return {rank.rank: rank.nic_gbps / 8 / users[rank.host, rank.nic] for rank in ranks if rank.nic_gbps}


def _bandwidth(name: str, paths: list[PathFacts], ranks: list[RankFacts], shares: dict[int, float]) -> Finding:
    paths = sorted(paths, key=lambda path: path.gb_per_s)
    median = statistics.median(path.gb_per_s for path in paths)
    detail = f"{paths[0].gb_per_s:.3g} to {paths[-1].gb_per_s:.3g} GB/s, with a median of {median:.3g}"
    if shares:
        detail += f"; the ports should give a rank {statistics.median(shares.values()):.3g}"

    def expected(path: PathFacts) -> float:
        return min((shares[end] for end in (path.source, path.target) if end in shares), default=median)

    if slow := [path for path in paths if path.gb_per_s < _LEAST_SHARE * expected(path)]:
        listed = _listed(slow, lambda path: f"{_name(path, ranks)}, {path.gb_per_s:.3g}")
        return Finding(name, "slow", f"{detail}. Under half of that: {listed}")
    return Finding(name, "ok", detail)


def _latency(paths: list[PathFacts], ranks: list[RankFacts]) -> Finding:
    timed = sorted(((path.round_trip_us or 0, path) for path in paths), key=lambda each: -each[0])
    transport = "RDMA" if ranks[0].is_rdma else "TCP"
    median, most = statistics.median(us for us, _ in timed), _MOST_US[transport]
    detail = (
        f"a round trip takes {timed[-1][0]:.0f} to {timed[0][0]:.0f} us, with a median of {median:.0f}; "
        f"{transport} in one cluster should take under {most}"
    )
    if slow := [(us, path) for us, path in timed if us > most]:
        listed = _listed(slow, lambda each: f"{_name(each[1], ranks)}, {each[0]:.0f}")
        return Finding("latency between nodes", "slow", f"{detail}. Over that: {listed}")
    return Finding("latency between nodes", "ok", detail)
