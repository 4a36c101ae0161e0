"""Faults that strike inside a worker. Each takes a job and returns it with the fault planted in its task."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from abreast.run import resume


def _is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def wrapping(job, name, wrapper):
    """Has `wrapper(method, *arguments)` stand in for a method of the job's task, and of its copies."""
    original = type(job.task)

    def method(self, *arguments):
        return wrapper(getattr(original, name).__get__(self), *arguments)

    members = {name: method, "name": original.name, "__module__": original.__module__}
    job.task.__class__ = type(original.__name__, (original,), members)
    return job


def with_layout(**changes):
    """Not a fault: a layout that the plan chooses only for a GPU."""
    return lambda job: replace(job, plan=replace(job.plan, layout=replace(job.plan.layout, **changes)))


def out_of_memory(where, pass_number=None, above_tokens=50):
    """On the last rank: in one training pass, or in every pass of several examples above a size."""

    def fail(_=None):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def plant(job):
        passes = []

        def failing_loss(loss, model, batch):
            passes.extend([1] * torch.is_grad_enabled())
            ids, labels = batch.inputs["input_ids"], batch.inputs["labels"]
            examples = batch.inputs["bounds"].lengths if "bounds" in batch.inputs else ids
            too_large = len(examples) > 1 and ids.numel() + labels.numel() > above_tokens
            strikes = _is_last_rank() and (too_large if pass_number is None else len(passes) == pass_number)
            if strikes and where == "forward":
                loss(model, batch)
                fail()
            if not strikes or not torch.is_grad_enabled():
                return loss(model, batch)

            def fail_late(module, inputs, output):  # by then most gradients are done
                output.register_hook(fail)

            first = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
            with first.register_forward_hook(fail_late):
                return loss(model, batch)

        return wrapping(job, "training_loss", failing_loss)

    return plant


def comparing_passes(job):
    """Not a fault: fails the job unless an embedding step's second pass repeats its first."""
    first = {}

    def represent(method, model, batch):
        vectors, key = method(model, batch), tuple(batch.inputs["input_ids"].flatten().tolist())
        if model.training and not torch.is_grad_enabled():
            first[key] = torch.cat(vectors)
        elif model.training:
            torch.testing.assert_close(torch.cat(vectors), first[key])
        return vectors

    return wrapping(job, "represent", represent)


def in_epoch(epoch, action, marker):
    """The last rank does `action` once, however often it is restarted."""

    def plant(job):
        def striking_collate(collate, examples):
            if examples[0].seed[1:2] == (epoch,) and _is_last_rank() and not Path(marker).exists():
                Path(marker).touch()
                action()
            return collate(examples)

        return wrapping(job, "collate", striking_collate)

    return plant


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


def planted(monkeypatch, sabotage):
    """Makes `abreast.train` run into the fault."""
    from abreast.run.prepare import prepare_job

    monkeypatch.setattr(resume, "prepare_job", lambda *args, **kwargs: sabotage(prepare_job(*args, **kwargs)))
