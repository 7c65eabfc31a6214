"""Serves a small MoE layer through the changes that an engine meets, with one CUDA graph for each rank.

    ferry run -n 3 examples/serve.py

The last rank dies, the others take over its experts, a new process replaces it, and all sleep and wake. Every output is
checked against one process. On CPUs the layer runs eagerly.
"""

import json
import os
import subprocess
import sys

import torch
from torch import Tensor

import ferry

EXPERTS, HIDDEN, TOPK, TOKENS = 12, 128, 2, 16
LOADS = torch.ones(EXPERTS)  # an engine would record them


class Server:
    def __init__(self, group: ferry.Group, placement: ferry.Placement) -> None:
        cards = torch.cuda.device_count()
        device = torch.device("cuda", group.rank % cards) if cards else torch.device("cpu")
        if cards:
            torch.cuda.set_device(device)
        self.ep = ferry.Exchange(group, EXPERTS, HIDDEN, TOPK, TOKENS, device, placement=placement, auto_mask=True)

        torch.manual_seed(0)  # the same model on every rank
        self.router = torch.randn(HIDDEN, EXPERTS).to(device)
        self.checkpoint = torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5
        self.experts = self.checkpoint[self.ep.local_experts].to(device)
        torch.manual_seed(1 + group.rank)

        self.x = torch.zeros(TOKENS, HIDDEN, device=device)
        self.out = self.layer()  # a capture cannot load kernels
        self.graph = torch.cuda.CUDAGraph() if cards else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.out = self.layer()

    def route(self) -> tuple[Tensor, Tensor]:
        weights, ids = (self.x @ self.router).softmax(1).topk(TOPK)
        return ids, weights

    def layer(self) -> Tensor:
        got = self.ep.dispatch(self.x, *self.route(), layout="padded")
        return self.ep.combine(torch.bmm(got.rows, self.experts), got.route)

    def step(self, stage: str) -> None:
        self.x.normal_()
        if self.graph:
            self.graph.replay()
        else:
            self.out = self.layer()
        self.ep.check()

        ids, weights = (each.cpu() for each in self.route())
        expected = torch.einsum("th,tkhi,tk->ti", self.x.cpu(), self.checkpoint[ids], weights)
        torch.testing.assert_close(self.out.cpu(), expected, atol=1e-4, rtol=1e-4)
        if self.ep.group.rank == 0:
            print(f"{stage}: right outputs, masked ranks {self.ep.masked}")

    def spread_experts(self) -> None:
        """The graph holds the address of `experts`, so they change in place."""
        self.ep.place(ferry.balance.plan(LOADS, current=self.ep.placement, without=self.ep.masked))
        self.experts.copy_(self.checkpoint[self.ep.local_experts])


def lose_a_rank(server: Server) -> None:
    group = server.ep.group
    server.step("at the start")
    server.ep.barrier()
    server.ep.check()
    if group.rank == group.size - 1:
        os._exit(0)  # as in a crash, it tells nobody
    try:
        server.step("with a dead rank")
    except ferry.PeerLost:
        server.spread_experts()
    server.step("after the loss")


def start_replacement(ep: ferry.Exchange) -> subprocess.Popen[bytes]:
    """A cluster's scheduler would do this. The ticket is a secret, so it stays off the command line."""
    invitation = json.dumps([ep.ticket, ep.masked[0], ep.placement.seats])
    return subprocess.Popen([sys.executable, __file__], env=os.environ | {"SERVE_INVITATION": invitation})


def main() -> None:
    replacement = None
    if invitation := os.environ.get("SERVE_INVITATION"):
        ticket, rank, seats = json.loads(invitation)
        server = Server(ferry.Group.from_ticket(ticket, rank), ferry.Placement(EXPERTS, seats))
    else:
        group = ferry.Group.from_env()
        if group.size < 2:
            sys.exit("This needs two ranks or more: ferry run -n 3 examples/serve.py")
        # With one rank fewer there must still be a seat for every expert.
        server = Server(group, ferry.Placement.blocks(EXPERTS, group.size, spare=EXPERTS // group.size))
        lose_a_rank(server)
        if group.rank == 0:
            replacement = start_replacement(server.ep)
        while not server.ep.admit():
            server.layer()  # the others keep serving
        server.layer()  # meets the newcomer's warm-up

    server.spread_experts()
    server.step("with the replacement")

    server.ep.sleep()  # training could use the memory now
    server.ep.wake()
    server.step("after a sleep")

    server.ep.close()
    if replacement:
        sys.exit(replacement.wait())


if __name__ == "__main__":
    main()
