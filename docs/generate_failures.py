"""Writes failures.md and causes.md from src/abreast/diagnosis/causes/. Run it after changing an entry."""

from collections.abc import Iterator
from pathlib import Path

from abreast.diagnosis import diagnose
from abreast.diagnosis.catalogue import catalogue

PAGE = Path(__file__).with_name("failures.md")
CATALOGUE_PAGE = Path(__file__).with_name("causes.md")
EXAMPLE = Path(__file__).parents[1] / "tests/diagnosis/samples/cuda-oom-train.rank-2.txt"

INTRODUCTION = """\
<!-- Written by docs/generate_failures.py. -->
# Why a job failed

`abreast explain` finds the cause of a failed training job in its logs, with the rank and the fix. The job
need not have used abreast. [causes.md](causes.md) lists every cause that it knows.

```
abreast explain job.log
abreast explain node-0.out node-1.out.gz    # one job's logs, in any order
abreast explain out/                        # a run folder, or a folder of logs
kubectl logs trainer-0 | abreast explain --json
```

```
{example}
```

It exits 0 whenever the logs could be read, and 2 otherwise. `abreast.explain(text)` returns what `--json`
prints. `abreast train` and `abreast run` end a failure with the same diagnosis, and keep it in
`failure.json`.

| JSON field | Meaning |
| --- | --- |
| `cause` | An id from [causes.md](causes.md) |
| `certain` | False where the cause is inferred, as from a bare SIGKILL. The headline then says "probably". |
| `alternatives`, `check` | The ids of other causes that fit too, and what to do to tell them apart |
| `rank`, `ranks` | The one guilty rank, or null; and all that the log shows failing in this way |
| `file`, `line`, `evidence` | The telling line. Lines are counted as by `grep -n`. |
| `frame` | The innermost frame of your own code |
| `what`, `details`, `followed`, `fix` | The cause, the log's figures, why other errors followed, what to do |

## What it reads

- Prefixes of mpirun, Horovod, torchrun, srun, Ray, DeepSpeed, CloudWatch, Kubernetes and Compose, stacked or
  in mid-line, and any other prefix that nearly every line has.
- The JSON, logfmt and CSV records of log collectors, and lines that a terminal has wrapped at a fixed width.
- Python's, IPython's and Rich's tracebacks, among colours, progress bars and other ranks' lines.
- gzip, UTF-16, and pastes with curly quotes, Markdown's escapes and links, or lost line breaks.

Tokens, keys and passwords are masked by their shape or by the name before them, so a secret with neither
stays visible. Control characters are removed or spelt out.

## How it decides

1. An error that the job survived is no cause. Nor is a logged sample, an echoed command or a source line.
2. A cause outranks its symptoms, such as timeouts, closed connections and torchrun's "Root Cause".
3. Among causes the earliest wins, and in a chain of exceptions the first.
4. The log's figures and frames choose among causes that share a message, as below.
5. Where more than one cause still fits, the answer says "probably", and adds the rows `or else` and `check`.
6. An unknown message gets a probable cause from its class, its frames and the statement that raised it: a
   `KeyError` in a data set's code points to the data, and an `AttributeError` inside TRL to the versions.
   Otherwise it is `python-exception`. Either answer quotes any advice that the message itself gives.
7. With symptoms alone the answer is `unknown`, with where to look next.

| "Out of memory" with | Cause |
| --- | --- |
| 30% of the GPU or more held outside the process, and enough for the request | `gpu-occupied` |
| The same on GPU 0, while another rank loads weights | `cuda-oom-load` |
| A request larger than the whole GPU, in training | `cuda-oversized-tensor` |
| 15% of the GPU or more reserved but unused, and enough for the request | `cuda-fragmentation` |
| Frames of loading, evaluation or saving | `cuda-oom-load`, `cuda-oom-eval`, `cuda-oom-save` |
| Frames that pin host memory | `pinned-memory` |
| NCCL's wording, `Cuda failure 2` | `nccl-out-of-memory` |
| A request of over 1 EB, or of terabytes in a collective of objects | `absurd-allocation` |
| None of these | `cuda-oom-train` |
"""

GROUPS = {
    "memory": "GPU memory",
    "limits": "Host memory, disks and the scheduler's limits",
    "devices": "GPUs and drivers",
    "platforms": "Windows, macOS and CPUs",
    "builds": "Compiled packages and toolkits",
    "versions": "Versions of libraries",
    "commands": "Commands and configs",
    "settings": "Settings and the environment",
    "processes": "Starting processes",
    "network": "Addresses and ports",
    "nccl": "NCCL",
    "ranks": "Ranks that disagree",
    "wrappers": "DDP, FSDP and activation checkpointing",
    "deepspeed": "DeepSpeed",
    "hub": "The hub and model files",
    "checkpoints": "Loading, saving and resuming",
    "adapters": "Adapters and quantization",
    "tensors": "Devices, types, shapes and gradients",
    "tokenizers": "Tokenizers and collators",
    "data": "Data sets and labels",
    "examples": "The form of the examples",
    "trainers": "Trainers and trackers",
    "sagemaker": "SageMaker",
    "program": "Anything else",
}

CAUSES = """\
<!-- Written by docs/generate_failures.py. -->
# Causes of failures

These are the {count} answers that [`abreast explain`](failures.md) can give. Their fixes are in
`src/abreast/diagnosis/causes/`. They come from the libraries' source and from public reports, and few have
been tried here on the hardware or the versions that they concern.

The last column says what abreast's own training does about a cause. [tested.md](tested.md) says which
hardware that has run on.
"""

CONCLUSION = """\
## Accuracy

**On failures that it has not seen, it gives the right cause and a working fix about four times in five.**
The aim is nine in ten. Of 69 excerpts from public GitHub issues, 57 (83%) got both, and one was confidently
wrong. A model that had not seen the rules gathered and labelled them. The rules now cover most of the misses,
so a new measurement needs a new set.

The figure depends on the set. This one leans toward well-known failures; four sets of 50 gave 68% to 82%
under fewer rules. Messages that belong to one project or model fare worst.

The answers are model-graded. One counts as right if it names the cause, or lists it under `or else`, and its
fix covers what worked. It is confidently wrong if it names another cause without "probably". The excerpts are
short, and more than half of the labels rest on knowledge of the library and not on the thread, so the figure
says little about long logs. The tests hold long logs of real failures under torchrun and mpirun on CPUs;
their GPU and SageMaker logs are model-written. So are the fixes, most of which have not been run.

## Limits

- Give one run's logs. Where several failed runs were appended to one file, the first failure is named.
  abreast's own logs mark each attempt, and only the last is read.
- A rank that hangs prints nothing, so a plain timeout is `unknown`. If one rank alone reported no wait, it is
  named in `details`.
- It matches wordings. A library's own bug, or a new message, gets `python-exception` or a broad cause.
- A SIGKILL from a person looks like one from the kernel's out-of-memory killer.
- Of a large log, the start, the end and the parts around alarming lines are read closely, and the rest is
  only searched.

## Speed

`python benchmarks/explain.py`, on a two-core virtual machine (AMD EPYC):

| Log | Time | Peak memory |
| --- | --- | --- |
| A small log, median of 9 | 0.26 s | 32 MiB |
| 1 GB of steps | 13.72 s | 39 MiB |
| 1 GB of samples | 14.79 s | 39 MiB |
| One line of 25 MB | 1.07 s | 39 MiB |
| One line of 50 MB | 1.38 s | 39 MiB |
| One line of 100 MB | 1.85 s | 39 MiB |

## Adding a cause

1. Add an entry to a file in `src/abreast/diagnosis/causes/`.
2. Add its message to a file in `tests/diagnosis/messages/`, and one that it must not match to
   `near-misses.txt`. A longer log goes in `tests/diagnosis/samples/ID.txt`, or `ID.rank-N.txt` if one rank is
   guilty.
3. Run `python docs/generate_failures.py` and `pytest tests/diagnosis`, which also tries the log under other
   prefixes.

```toml
[too-many-open-files]
title = "a process ran out of file descriptors"
fix = "Raise `ulimit -n`, or use fewer data workers."
rules = ['Too many open files']
```

Patterns are [RE2](https://github.com/google/re2/wiki/Syntax)'s, and see a line without its prefixes.

| Field of an entry | Meaning |
| --- | --- |
| `rules` | Patterns, or tables with a `text` and the fields below. A group `(?P<rank>...)` names the rank. |
| `blames` | `the writer` (the default), `every rank`, `rank 0` or `no rank` |
| `details`, `advice` | Pairs of a pattern and a sentence with `{1}`, `{2}` for its groups |
| `like`, `phase` | Take another entry's rules, for that phase only |
| `printed` | A plain line shows it as surely as an exception. Otherwise such a line only suggests it. |
| `often_caught` | Libraries print it and go on, so it counts for less unless it ended the process. |
| `also`, `check` | Defaults for its rules |
| `in_train` | What abreast's own training does about it |

| Field of a rule | Meaning |
| --- | --- |
| `has`, `unless` | A pattern that the same message must, or must not, match. `has` sees quoted values too. |
| `when` | A condition on the figures of an out-of-memory message, from `gpu_memory.py` |
| `under`, `raised_in` | A pattern for any frame of its traceback, or the innermost, as `file:function` |
| `statement` | A pattern for the source line that raised it |
| `after` | A pattern that another line must match. That line becomes the evidence. |
| `until` | A pattern that no later line may match, for a state that can pass, such as a wait |
| `phase` | `train`, `eval`, `load` or `save` |
| `at_start` | It counts only before the first logged loss. |
| `warning` | It counts in a warning too. |
| `likely` | It only suggests the cause, and counts only if the job failed. |
| `last_resort` | It counts only if nothing else explains the failure. |
| `priority` | The highest wins, and then the rule with more conditions. Below 0 it needs an exception. |
| `priority` of -4 or less | A fallback: the answer names the library, and abreast's own errors are exempt. |
| `also`, `check` | Other causes that fit, and how to tell them apart. A `check` makes the answer probable. |
| `title`, `fix` | In place of the entry's |

Messages that follow from a failure belong in `src/abreast/diagnosis/symptoms.toml`.
"""


def catalogue_sections() -> Iterator[str]:
    causes = catalogue().causes.values()
    yield CAUSES.format(count=len(causes))
    for group in GROUPS | {cause.group: "" for cause in causes}:
        rows = "".join(
            f"| `{cause.id}` | {cause.title} | {cause.in_train} |\n"
            for cause in causes
            if cause.group == group
        )
        yield f"## {GROUPS.get(group, group.capitalize())}\n"
        yield f"| Cause | Meaning | In `abreast train` |\n| --- | --- | --- |\n{rows}"


def render() -> dict[Path, str]:
    introduction = INTRODUCTION.format(example="\n".join(diagnose(EXAMPLE.read_bytes()).lines()))
    return {PAGE: f"{introduction}\n{CONCLUSION}", CATALOGUE_PAGE: "\n".join(catalogue_sections())}


if __name__ == "__main__":
    for page, text in render().items():
        page.write_text(text, encoding="utf-8")
