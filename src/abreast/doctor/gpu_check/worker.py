"""A rank's program: runs the named cases in turn. Rank 0 writes a result file for each."""

import faulthandler
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from abreast.doctor.gpu_check import gradients, memory
from abreast.doctor.gpu_check.cases import STARTED, WORKLOADS, Case, Result, named_cases
from abreast.doctor.gpu_check.rank import Rank
from abreast.files import write_whole

CHECKS: dict[str, Callable[[Case, Rank], Result | None]] = {
    "gradients": gradients.check_gradients,
    "long-tail": gradients.check_gradients,
    "dropout": gradients.check_dropout,
    "fp16-weights": gradients.check_fp16_weights,
    "bf16-weights": gradients.check_bf16_weights,
    "out-of-memory": memory.check_out_of_memory,
    "plan": memory.check_plan,
    "attention": memory.check_attention,
}
SECONDS_FOR_PEERS_TO_FAIL = 15


def main(folder: Path, case_seconds: float, names: list[str]) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device, folder)
    store = dist.FileStore(str(folder / "errors"))
    store.set_timeout(timedelta(seconds=SECONDS_FOR_PEERS_TO_FAIL))
    cases = named_cases(names)
    for case in cases:
        if case.model in WORKLOADS:
            gradients.saved_model(case.model, rank)
    (folder / STARTED).touch()
    for case in cases:
        print("case", case.name, flush=True)
        faulthandler.dump_traceback_later(0.7 * case_seconds)  # so that the log shows where a case hung
        try:
            result = CHECKS[case.check](case, rank)
        except Exception as error:
            traceback.print_exc()
            result = Result("fail", note=f"{type(error).__name__}: {error}"[:500])
            if not can_go_on(store, case.name, result.note, rank):
                raise
        if rank.number == 0:
            assert result is not None
            write_whole(case.result_file(folder), json.dumps(asdict(result)))
        gc.collect()


def can_go_on(store: dist.Store, case_name: str, error: str, rank: Rank) -> bool:
    """Whether every rank met the same error, so that none waits in a collective, and the device works."""
    store.set(f"{case_name}/{rank.number}", error)
    try:
        errors = {store.get(f"{case_name}/{number}") for number in range(rank.count)}
        if rank.on_gpu:
            torch.cuda.synchronize()  # after an illegal access or a failed assertion, every call raises
    except RuntimeError:
        return False
    return len(errors) == 1


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
