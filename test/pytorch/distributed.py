"""torchrun --nproc-per-node 2 distributed.py DEVICE: each process's gradients must be the mean of both's."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from cases import CASES, error, joined
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = sys.argv[1]
dist.init_process_group("gloo")
if device == "cuda":
    torch.cuda.set_device(0)
mesh = init_device_mesh(device, (2,))


def sharded(module):
    return fully_shard(module, mesh=mesh, reshard_after_forward=True)


def descend(module, batches):
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(2):
        optimizer.zero_grad()
        sum(joined(module(*inputs)).square().mean().log() / len(batches) for inputs in batches).backward()
        optimizer.step()


for name, case in CASES.items():
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        torch.manual_seed(0)
        _, alone = case.pair(device)
        batches = [case.inputs(device) for _ in range(2)]
        start, shared = copy.deepcopy(alone), wrap(copy.deepcopy(alone))
        descend(alone, batches)
        descend(shared, [batches[dist.get_rank()]])
        if wrap is sharded:
            shared.unshard()
        moves = [joined(each.parameters()) - joined(start.parameters()) for each in (shared, alone)]
        assert error(*moves) <= 1e-4, (name, wrap.__name__, error(*moves))
dist.barrier()
# Gloo's threads free a finished collective's tensors, and abort the process if Python is shutting down by then.
os._exit(0)
