"""What `ferry doctor --join` says of clusters that no test has."""

import itertools

from ferry.cli.cluster_findings import judge_cluster
from ferry.cli.cluster_probe import PathFacts, RankFacts


def cluster():
    """Two healthy hosts of two GPUs, each with a port of 400 Gb/s and three cores."""
    ranks = [
        RankFacts(rank, f"gpu{rank // 2}", rank // 2, [*range(3 * rank, 3 * rank + 3)], None, f"mlx5_{rank % 2}:1",
                  True, 400, True, "")
        for rank in range(4)
    ]  # fmt: skip
    paths = {
        (a, b): PathFacts(a, b, True, *((300, None) if a // 2 == b // 2 else (45, 30)))
        for a, b in itertools.permutations(range(4), 2)
    }
    return ranks, paths


def complaints(ranks, paths):
    findings = judge_cluster(ranks, list(paths.values()), on_gpu=True)
    return {each.name: f"{each.state}: {each.detail}" for each in findings if each.state != "ok"}


def test_a_healthy_cluster_gets_no_complaint():
    assert complaints(*cluster()) == {}


def test_each_bad_path_is_named_with_its_nics():
    ranks, paths = cluster()
    paths[0, 3].gb_per_s, paths[2, 1].round_trip_us, paths[3, 2].gb_per_s, paths[1, 0].is_correct = 12, 900, 20, False
    said = complaints(ranks, paths)
    assert said["bandwidth between nodes"].endswith(
        "50. Under half of that: rank 0 (gpu0 mlx5_0:1) to rank 3 (gpu1 mlx5_1:1), 12"
    )
    assert said["latency between nodes"].endswith("Over that: rank 2 (gpu1 mlx5_0:1) to rank 1 (gpu0 mlx5_1:1), 900")
    assert said["bandwidth within nodes"].endswith("Under half of that: rank 3 (gpu1) to rank 2 (gpu1), 20")
    assert said["rows"] == "broken: wrong on rank 1 (gpu0) to rank 0 (gpu0)"


def test_ranks_that_share_a_port_share_its_rate():
    ranks, paths = cluster()
    for path in paths.values():
        path.gb_per_s = 20
    assert list(complaints(ranks, paths)) == ["bandwidth between nodes"]
    for rank in ranks:
        rank.nic = "mlx5_0:1"
    assert complaints(ranks, paths) == {}


def test_too_few_cores_and_rows_through_host_memory():
    ranks, paths = cluster()
    ranks[1].cores, ranks[3].cores = [7], ranks[2].cores
    ranks[0].uses_gpudirect, ranks[0].why_staged = False, "FERRY_GPUDIRECT is 0"
    said = complaints(ranks, paths)
    assert said["cores"].startswith("slow: rank 1 on gpu0 has 1; the 2 ranks on gpu1 have 3 in all. Give each rank 3")
    assert said["GPUDirect"] == "absent: not used, because FERRY_GPUDIRECT is 0"
