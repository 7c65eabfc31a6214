"""Ranks in network namespaces of their own, whose links can be counted, slowed and cut."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import ferry
from support.commands import FERRY, finish, start
from support.faults import blames, die, loses, stderr_into
from support.reference import BF16
from support.serving import Batch, run_every_style, serving_exchange

pytestmark = [pytest.mark.cpu, pytest.mark.network]

LINK_SECONDS = 1


def serves(me, hosts, places):
    hosts.move_to(places[me.rank])
    with serving_exchange(me) as ep:
        run_every_style(me, ep)
        return ep.network.nodes


def test_nodes_are_found_by_trying_in_any_order_of_ranks(newborn, hosts):
    assert newborn.run(4, serves, hosts, [2, 0, 2, 1]) == [[0, 1, 0, 2]] * 4


def counts_bytes(me, hosts):
    hosts.move_to(me.rank // 2)
    tokens, hidden, experts = 256, 7168, 64
    all_ids = [np.random.default_rng(rank).random((tokens, experts)).argsort()[:, :8] for rank in range(4)]
    abroad = [(ids // 32 != rank // 2) for rank, ids in enumerate(all_ids)]
    to_nodes, slots = sum(each.any(1).sum() for each in abroad), sum(each.sum() for each in abroad)
    to_ranks = sum(
        (ids // 16 == peer).any(1).sum() for rank, ids in enumerate(all_ids) for peer in {0, 1, 2, 3} - {rank, rank ^ 1}
    )
    routing = 8 * (2 + 4)  # ids in two bytes, and weights
    x, excess = np.ones((tokens, hidden), BF16), {}

    def count(name, least, call, *arguments, **options):
        # On a busy machine TCP at times sends a segment twice, and each is nearly 1% of a call.
        counts = []
        for _ in range(4):
            ep.barrier()
            before = max(me.share(hosts.bytes_sent()))
            result = call(*arguments, **options)
            me.barrier()
            counts.append(max(me.share(hosts.bytes_sent() - before)))
        excess[name] = min(counts) / least - 1
        return result

    with me.exchange(experts, hidden, 8, max_tokens=tokens) as ep:
        for layout, there, back in (
            ("rank", to_nodes, to_nodes),
            ("expert", to_nodes, to_nodes),
            ("padded", to_ranks, slots),
        ):
            options = {"layout": layout, "capacity": 200 if layout == "padded" else None}
            count(
                f"{layout} FP8",
                there * (hidden + 224 + routing),
                ep.dispatch,
                x,
                all_ids[me.rank],
                cast="fp8",
                **options,
            )
            got = count(
                f"{layout} dispatch", there * (2 * hidden + routing), ep.dispatch, x, all_ids[me.rank], **options
            )
            count(f"{layout} combine", back * 2 * hidden, ep.combine, got.rows, got.route)
    return excess


@pytest.mark.unsanitized("it adds time and no new path")
def test_bytes_on_the_wire_are_within_three_percent_of_the_least(newborn, hosts):
    excess = newborn.run(4, counts_bytes, hosts)[0]
    print(excess)
    assert all(0 < each < 0.03 for each in excess.values()), excess


def cut_in_mid_call(me, hosts, second_hand):
    """The ranks in `second_hand` hear of the cut from a local peer, before their own links time out."""
    os.environ["FERRY_LINK_TIMEOUT"] = str(600 if me.rank in second_hand else LINK_SECONDS)
    hosts.move_to(me.rank // 2)
    far = [rank for rank in range(4) if rank // 2 != me.rank // 2]
    x, ids = np.ones((4000, 1024), np.float32), np.tile([0, 11], (4000, 1))  # seconds at this rate
    with serving_exchange(me) as ep:
        if me.rank == 0:
            hosts.limit("100mbit")
            threading.Timer(0.3, hosts.part, (0, 1)).start()
        with pytest.raises(ferry.PeerLost, match=r"on host.*cannot be reached over the network") as caught:
            ep.dispatch(x, ids)
        assert 1e6 < hosts.bytes_sent() < x.nbytes
        assert set(caught.value.ranks) <= set(far)
        assert caught.value.ranks
        ep.mask(far)
        run_every_style(me, ep, far)


@pytest.mark.parametrize("second_hand", [(), (0, 3)], ids=["first hand", "second hand"])
def test_a_link_cut_in_mid_call_names_the_other_side_and_each_side_can_go_on(newborn, hosts, second_hand):
    newborn.run(4, cut_in_mid_call, hosts, second_hand, seconds=60)


def one_link_of_three(me, hosts):
    os.environ["FERRY_LINK_TIMEOUT"] = str(LINK_SECONDS)
    hosts.move_to(me.rank)
    with serving_exchange(me, auto_mask=True) as ep:
        if me.rank == 0:
            hosts.part(1, 2)
        me.barrier()
        with pytest.raises(ferry.PeerLost) as caught:
            Batch(me, ep, "rank rings").run()
        assert set(caught.value.ranks) <= {1, 2}
        masked = ep.masked
        if me.rank not in masked:
            run_every_style(me, ep, masked)
        me.barrier()
        return masked


def test_the_ranks_agree_on_who_stays_when_only_one_link_is_cut(newborn, hosts):
    masked = newborn.run(3, one_link_of_three, hosts, seconds=60)
    assert masked[0] in ([1], [2], [1, 2])
    assert all(masked[rank] == masked[0] or rank in masked[0] for rank in (1, 2))


def short_cut(me, hosts):
    hosts.move_to(me.rank)
    with serving_exchange(me) as ep:
        if me.rank == 0:
            hosts.part(0, 1)
            threading.Timer(0.3, hosts.part, (0, 1), {"apart": False}).start()
        me.barrier()
        run_every_style(me, ep)


def test_a_short_cut_is_only_a_delay(newborn, hosts):
    newborn.run(2, short_cut, hosts)


def late_rows(me, hosts):
    """Rank 1 drops a hook, so it wants no row from rank 2. Later rank 0 has a row for the same slot."""
    hosts.move_to(me.rank)
    x = np.zeros((int(me.rank == 1), 16), np.float32)
    with me.exchange(3, 16, 1, max_tokens=1) as ep:
        from_2, from_0 = (ep.dispatch(x, np.full((len(x), 1), expert), layout="padded") for expert in (2, 0))
        ready = np.array([me.rank != 2], np.int32)
        if me.rank == 2:  # its header gets through, and its row is held up
            threading.Timer(0.2, lambda: (hosts.part(1, 2), ready.fill(1))).start()
            threading.Timer(0.7, hosts.part, (1, 2), {"apart": False}).start()
        ep.combine_with_hook(np.full_like(from_2.rows, 666), from_2.route, ready=ready)
        for value in 1, 2:
            assert (ep.combine(np.full_like(from_0.rows, value), from_0.route) == value).all()


def test_rows_that_come_late_never_land_on_those_of_a_later_call(newborn, hosts):
    newborn.run(3, late_rows, hosts)


def masks_behind_a_slow_link(me, hosts):
    """Rank 1 is still taking in rank 0's rows when rank 0 has finished, and masks rank 2."""
    hosts.move_to(me.rank)
    x = np.ones((256 * (me.rank == 0), 1024), np.float32)
    with me.exchange(3, 1024, 1, max_tokens=256) as ep:
        if me.rank == 0:
            hosts.limit("3mbit")  # so that the rows take longer than a mask waits for a step
        ep.barrier()
        assert ep.dispatch(x, np.ones((len(x), 1), int), layout="padded").counts[0] == 256 * (me.rank == 1)
        ep.mask([2])


def test_a_planned_mask_spoils_no_call_that_a_slower_rank_is_still_in(newborn, hosts):
    newborn.run(3, masks_behind_a_slow_link, hosts)


def host_is_replaced(me, hosts, note):
    """Rank 0 dies and its host falls silent. Process 2 takes its place."""
    hosts.move_to(min(me.rank, 2))
    ep = serving_exchange(me.among([0, 1])) if me.rank < 2 else None
    ticket = me.share(ep and ep.ticket)[1]
    assert ticket.startswith("ferry 2 ")
    if me.rank == 0:
        die(note)
    if me.rank == 1:
        with loses(0, note):
            ep.barrier()
        ep.mask([0])
        with stderr_into(note.with_name("warnings")):
            while ep.masked:
                ep.admit()
        assert note.with_name("warnings").read_text() == ""
    else:
        hosts.part(0, 2)
        ep = serving_exchange(me.replacing(0, ticket))
    me = me.among([2, 1])
    assert ep.network.nodes == [0, 1]
    assert len(set(me.share(ep.ticket))) == 1
    run_every_style(me, ep)
    ep.close()


def test_a_replacement_may_be_on_a_host_that_had_no_rank(newborn, hosts, tmp_path):
    newborn.run(3, host_is_replaced, hosts, tmp_path / "death", may_die={0})


def ticket_lacks_the_root(me, hosts):
    """Process 3 replaces rank 0, whose address the first ticket therefore lacks. Process 4 then replaces rank 2."""
    hosts.move_to([0, 1, 1, 2, 0][me.rank])
    ep = serving_exchange(me.among([0, 1, 2])) if me.rank < 3 else None
    ticket = me.share(ep and ep.ticket)[0]
    for leaves, comes, staying in (0, 3, [1, 2]), (2, 4, [3, 1]):
        if me.rank in [leaves, *staying]:
            ep.mask([leaves])
        if me.rank == comes:
            ep = serving_exchange(me.replacing(leaves, ticket))
        while me.rank in staying and ep.masked:
            ep.admit()
        me.barrier()
    if me.rank in (3, 1, 4):
        run_every_style(me.among([3, 1, 4]), ep)
    ep.close()


def test_an_old_ticket_serves_while_any_of_its_members_is_left(newborn, hosts):
    newborn.run(5, ticket_lacks_the_root, hosts, seconds=60)


def wrong_nic(me, hosts, log):
    """UCX finds no way from an interface to another host's loopback."""
    hosts.move_to(me.rank)
    with serving_exchange(me) as ep:
        ep.mask([2])
        if me.rank == 2:
            os.environ["FERRY_NIC"] = "lo"
            with pytest.raises((ferry.ResourceError, ferry.PeerRefused), match="give both the same kind of NIC"):
                serving_exchange(me.replacing(2, ep.ticket))
            return
        with stderr_into(log / str(me.rank)):
            while not (log / str(me.rank)).read_text():
                assert ep.admit() == []
        assert "admitted no replacement" in (log / str(me.rank)).read_text()
        run_every_style(me, ep, [2])


def test_a_replacement_with_the_wrong_nic_costs_a_warning(newborn, hosts, tmp_path):
    newborn.run(3, wrong_nic, hosts, tmp_path, seconds=60)


def behind_a_wall(me, hosts):
    hosts.move_to(me.rank)
    if me.rank == 0:
        hosts.part(0, 1)
    words = "no TCP connection leads from host1 to rank 0 on host0 .* open the firewall"
    with blames(ferry.ResourceError if me.rank else ferry.PeerRefused, [1, 0] if me.rank else [1], words):
        me.exchange()


def test_hosts_that_cannot_reach_each_other_are_named(newborn, hosts):
    newborn.run(2, behind_a_wall, hosts)


LAUNCHERS = {
    "torchrun": lambda rank: {
        "RANK": rank,
        "WORLD_SIZE": 3,
        "LOCAL_WORLD_SIZE": 2 - rank // 2,
        "MASTER_ADDR": "10.77.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": rank // 2,
    },
    "srun": lambda rank: {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": 3,
        "SLURM_STEP_TASKS_PER_NODE": "2,1",
        "SLURM_STEP_NODELIST": "10.77.0.[1-2,9],other",
        "SLURM_JOB_ID": 7,
    },
    "by hand": lambda rank: {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "10.77.0.1"},
    "mpirun": lambda rank: {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 3,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 2 - rank // 2,
        "PMIX_SERVER_TMPDIR": Path("/tmp", str(rank // 2)),
        "FERRY_RENDEZVOUS": "10.77.0.1:29511",
    },
}


@pytest.mark.command
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_variables_lead_to_ranks_on_other_hosts(hosts, launcher):
    bench = *FERRY, "bench", "--join", "--json", "--device=cpu", "--no-baselines", "--tokens=8", "--hidden=128"
    job = [
        start(*hosts.command_on(rank // 2, *bench, "--iterations=1"), **LAUNCHERS[launcher](rank)) for rank in range(3)
    ]
    first, *others = (finish(process).stdout for process in job)
    assert others == ["", ""]
    report = json.loads(first)
    assert report["notes"] == ["The ranks are on 2 nodes (2 + 1). Rank 0 uses TCP on eth0."]
    assert all(each["correct"] and each["network_bytes"] > 0 for each in report["measurements"])
