"""A job that does its work and tidies nothing up: python -m support.ending_job BACKEND."""

import os
import sys
import time

import torch
import torch.distributed as dist

import ferry
from support.deep_ep_v1 import LowLatencyBatch, low_latency_buffer
from support.ranks import Rank
from support.serving import Batch, serving_exchange

dist.init_process_group("gloo")
me = Rank(ferry.Group.from_torch(), sys.argv[1])
short_lived = dist.new_group()
ep = serving_exchange(Rank(ferry.Group.from_torch(short_lived), me.backend))
dist.destroy_process_group(short_lived)

with_tensors = Rank(me.group, "cuda" if me.on_gpu else "torch")
buffer = low_latency_buffer(with_tensors)
LowLatencyBatch(with_tensors).run(buffer, async_finish=True)

batch = Batch(me, ep, "rank rings")
kept = Batch(me, ep, "padded arena")
for _ in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
    kept.run()

batch.run()
batch.dispatch()
batch.compute()
if me.rank > 0:
    me.delay(1)
batch.send_back()()  # on a GPU, rank 0 reaches its exit with this still queued
if me.rank > 0:
    batch.verify()
    time.sleep(3)
    ep.check()
    dist.destroy_process_group()
    os.write(1, b"done\n")
