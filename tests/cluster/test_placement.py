"""How tasks divide their hosts. No GPU takes part: the tasks are told what they see."""

from dataclasses import replace

import pytest

from abreast.cluster.devices import DeviceKind
from abreast.cluster.schedulers import HostView, Placement, RankAssignment, SchedulerTask
from abreast.errors import UsageError
from abreast.launcher import Launch, Nodes
from abreast.launcher.workers.launch import worker_environment
from abreast.planner.hardware import GIB, Hardware, whole_host


def assignments(layout, cores=lambda rank: range(8), quota=64, **task):
    """`layout` has a word for each task: its host, then a letter for each GPU that it sees."""
    views = [
        HostView(word[0], "", list(word[1:]), list(cores(rank)), min(quota, len(cores(rank))))
        for rank, word in enumerate(layout.split())
    ]
    return [
        RankAssignment(SchedulerTask("Slurm", rank, len(views), **task), views) for rank in range(len(views))
    ]


@pytest.mark.parametrize(
    ("layout", "order", "places"),
    [
        ("1ab 1ab 2ab 2ab", [0, 1, 2, 3], "0/2@0 1/2@0 0/2@1 1/2@1"),
        ("1ab 2ab 1ab 2ab", [0, 2, 1, 3], "0/2@0 0/2@1 1/2@0 1/2@1"),  # dealt out in turn
        ("1a 1b 2a 2b", [0, 1, 2, 3], "0/1@0 0/1@1 0/1@2 0/1@3"),  # each is shown only its own GPU
        ("1ab 1cd 1ab 1cd", [0, 2, 1, 3], "0/2@0 0/2@1 1/2@0 1/2@1"),  # or those of its socket
        ("1 1 1", [0, 1, 2], "0/3@0 1/3@0 2/3@0"),
    ],
)
def test_local_rank_is_the_index_of_a_gpu_that_no_other_task_takes(layout, order, places, tmp_path):
    found = []
    for rank, assignment in enumerate(assignments(layout)):
        assert assignment.order == order
        nodes = Nodes()
        nodes.count, nodes.placement = len(order), assignment.placement
        variables = worker_environment(Launch(1, True, tmp_path, nodes=nodes), order.index(rank), 1, "run")
        found.append("{LOCAL_RANK}/{LOCAL_WORLD_SIZE}@{GROUP_RANK}".format(**variables))
    assert found == places.split()


@pytest.mark.parametrize(
    ("layout", "is_one_device", "workers"),
    [("1ab 2ab", False, None), ("1ab 1cd", False, None), ("1abcd 1abcd", False, 1), ("1ab 2ab", True, 1)],
)
def test_a_task_takes_the_gpus_that_are_its_alone(layout, is_one_device, workers):
    assert [each.workers for each in assignments(layout, is_one_device=is_one_device)] == [workers] * 2


def test_one_task_speaks_on_each_terminal():
    assert [each.placement.shows_output for each in assignments("1 2 1 2")] == [True, True, False, False]
    assert [each.placement.shows_output for each in assignments("1 2 1 2", shares_terminal=True)] == [
        True,
        *[False] * 3,
    ]


def test_cores_are_shared_only_where_tasks_are_not_bound_apart():
    assert assignments("1 1 1", lambda rank: range(9))[0].placement.cores == 3
    assert assignments("1 1 2 2")[0].placement.cores == 4
    assert assignments("1 1", lambda rank: range(8 * rank, 8 * rank + 8))[1].placement.cores == 8
    assert assignments("1 1", quota=4)[0].placement.cores == 2


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("1ab 1ab 1ab", "3 tasks on 1, which see 2 GPU"),
        ("1ab 1bc", "overlapping"),
        ("1a 1", "unequal"),
        ("1ab 1ab 2ab", r"2 task\(s\) on 1 and 1 task\(s\) on 2"),
    ],
)
def test_layouts_that_cannot_work_are_refused(layout, fault):
    with pytest.raises(UsageError, match=fault):
        assignments(layout)


def test_the_planner_sees_whole_hosts(monkeypatch):
    own = Hardware("this machine", DeviceKind("CPU", False, False), 1, 12 * GIB, host_bytes=12 * GIB, nodes=8)
    whole = whole_host(own, Placement(4, 4), commands=8)
    assert (whole.devices_per_node, whole.nodes, whole.capacity_bytes) == (4, 2, 3 * GIB)
    monkeypatch.setattr("abreast.planner.hardware.free_gpu_bytes", lambda count: min([9, 9, 5, 9][:count]))
    on_gpus = replace(own, kind=DeviceKind("T4", True, False))
    assert [whole_host(on_gpus, Placement(4, sharers), 8).capacity_bytes for sharers in (1, 4)] == [9, 5]
