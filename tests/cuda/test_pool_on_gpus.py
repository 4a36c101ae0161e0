"""This process as the rank of GPU 0, beside a worker on GPU 1."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from abreast.cluster.ranks import join_ranks
from abreast.scripts.pool import WorkerPool

pytestmark = [pytest.mark.slow, pytest.mark.two_gpus]


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(WorkerPool(devices=2)) as pool:
        yield pool


def on_all(pool, function, *args):
    with pool.running(function, *args):
        return function(*args)


def test_a_workers_exception_gets_through_nccl(pool):
    def work():
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        if join_ranks().rank == 1:
            raise KeyError("no such label")
        dist.all_reduce(total)
        total.item()
        join_ranks().barrier()

    with pytest.raises(KeyError, match="no such label"):
        on_all(pool, work)


@pytest.mark.simulated
def test_a_worker_uses_only_its_own_gpu_and_frees_it(pool):
    def backward(model):
        model(torch.ones(1, device="cuda")).backward()
        dist.all_reduce(model.weight.grad)
        return join_ranks().all_gather_object((str(model.weight.device), model.weight.grad.item()))

    def look():
        from simulated_cuda.native import backend

        return join_ranks().all_gather_object((backend.card(0).has_context, torch.cuda.memory_reserved()))

    model = torch.nn.Linear(1, 1).cuda()
    model.weight.register_hook(lambda gradient: gradient * 3)
    assert on_all(pool, backward, model) == [("cuda:0", 6), ("cuda:1", 6)]
    assert on_all(pool, look)[1] == (False, 0)


def test_each_call_can_shard_a_model_anew(pool):
    def step(groups_before):
        for _ in range(groups_before):  # so that the mesh's group has another name than in the last call
            dist.new_group()
        mesh = dist.DeviceMesh.from_group(dist.new_group(), "cuda")
        model = fully_shard(torch.nn.Linear(2, 2).cuda(), mesh=mesh)
        model(torch.ones(1, 2, device="cuda")).sum().backward()
        return (model.weight.grad * 2).full_tensor().tolist()

    assert on_all(pool, step, 3) == on_all(pool, step, 0) == [[2, 2], [2, 2]]


@pytest.mark.parametrize("devices", [1, 2])
def test_use_cpu_keeps_the_caller_off_the_gpus_only_in_the_call(devices):
    def look():
        ranks = join_ranks()
        ranks.require_exchange()
        return ranks.all_gather_object((ranks.device.type, ranks.kind.is_gpu, dist.get_backend()))

    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    with contextlib.closing(WorkerPool(devices=devices, use_cpu=True)) as pool:
        assert on_all(pool, look) == [("cpu", False, "gloo")] * devices
    assert (look(), os.getenv("CUDA_VISIBLE_DEVICES")) == ([("cuda", True, "nccl")], visible)
