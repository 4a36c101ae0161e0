"""RE2 patterns for lines that are not errors, but show the job's progress or identify its ranks."""

PROGRESS = (
    r"""(?i)(^|[\s'"{|(\[,/])(train(ing)?[_/ ]?|lm |avg[_ ]|total_|step_|mean )?loss['"]?\s*[:= ]\s*['"]?"""
    r"(?P<loss>-?\d+\.\d*(e[-+]?\d+)?|(nan|inf|0)\b)"
)
BAR = r"\d%\|[^|]*\| *\d+/\d+ \["
LIVE_GRADIENT = r"""grad_norm['"]?[:=] ?['"]?[\d.]*[1-9]"""
COLLAPSED_SCALE = (
    r"(?i)overflow.*(loss scale: 1(\.0)?, reducing to 1|loss scale to:? (0\.0[0\s]|0\.0$|[\d.]+e-\d))"
    r"|loss scale: +1\.0 \| grad norm: nan"
)
FINISH = (
    r"train_runtime|Training completed|Completed - Training job completed|Reporting training SUCCESS"
    r"|exits successfully|worker group successfully finished|^done +\S.* (steps in|already finished)"
    r"|(?i:training (is )?(finished|complete|done)\b|(finished|completed) training)|`Trainer.fit` stopped"
)
RESTART = r"will restart worker group|Restart \d+ of \d+|Restarting with |Setting OMP_NUM_THREADS environment"
RUN_WARNING = "=== abreast: warning === "
"""Starts a line of a log that the run went on after, whatever error it quotes."""
NEW_ATTEMPT = r"^=== abreast: new attempt"
"""abreast appends to its rank logs, so what comes before this line belongs to an earlier attempt."""
STOPPED = (
    r"forcefully exiting via|DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE)|MaxRuntimeExceeded"
    r"|got signal: (2|15)\b|KeyboardInterrupt|Stopped by SIG"
)
"""After one of these, a SIGKILL says nothing about memory."""

PHASE_LINES = {
    "train": r"Running training|eval_loss|eval_runtime|(?i:start(ing)? training)",
    "eval": r"Running (Evaluation|Prediction)|\*\*\* (Evaluate|Predict)|^(Evaluating|Validation|Validating)",
    "load": r"Loading checkpoint|Loading model from|(?i:resum(e|ing) (training )?from)|loading weights file",
    "save": r"(?i:\bsaving\b.*(model|checkpoint|state|weights|adapter))|train_runtime|Training completed",
}
PHASE_FRAMES = {
    "train": r":(training_step|train_step|train_batch|backward|_engine_run_backward|run_step)$"
    r"|/optim/\w+\.py:(step|_init_group)$",
    "eval": r":(_?(run_|do_)?(eval(uat(e|ion))?|predict(ion)?|valid(at(e|ion))?|test)"
    r"(_loop|_step|_epoch|_model)?|nested_concat|torch_pad_and_concatenate|compute_metrics|gather_for_metrics)$",
    "load": r":(_\w+_deserialize|_deserialize|from_pretrained|_?load(_from|_best|_sharded|_optimizer|_model)?"
    r"_(checkpoint|model|state|state_dict|and_scheduler)|load_file|deepspeed_load_checkpoint|restore_location"
    r"|set_module_tensor_to_device|_load_\w*(model|state)\w*|_move_model_to_device|resume\w*)$"
    r"|serialization\.py:(_?load|_legacy_load)$|module\.py:(_apply|to|cuda|convert)$",
    "save": r":((get_|get_model_|_?full_|full_optim_|optim_|_zero3_consolidated_\d+bit_)?state_dict"
    r"|_?save(_\w+)?|safe_save\w*|\w*_(pre|post)_state_dict_hook)$",
}
"""Matched against `file:function`. The innermost frame that matches gives the phase."""
OWN_FRAME = r"(-packages|src)/abreast/"

WORKER_EXIT = r"\(exitcode: ?(?P<status>-?\d+)\) local_rank: (?P<local_rank>\d+) \(pid: (?P<pid>\d+)\)"
TABLE_RANK = r"^\s*rank\s*: (?P<rank>\d+) \(local_rank: (?P<local_rank>\d+)\)"
TABLE_EXIT = r"^\s*exitcode\s*: (?P<status>-?\d+) \(pid: (?P<pid>\d+)\)"
RANK_EXIT = (
    r"MPI_ABORT was invoked on rank (?P<rank>\d+)",
    r"noticed that process rank (?P<rank>\d+) with PID",
    r"Process name: \[(\[\d+,\d+\]|[^,\]]+),(?P<rank>\d+)\]",
    r"[Pp]rocess (?P<rank>\d+) terminated with",
    r"rank (?P<rank>\d+) (was killed by|exited with status)",
)
TASK_EXIT = r"srun: error: \S+ tasks? (?P<tasks>[\d,-]+): (Exited|Killed|Out Of Memory|Bus|Segm|Abort)"
PID_RANKS = (
    r"pid=(?P<pid>\d+)\) world_rank=(?P<rank>\d+)",
    r":(?P<pid>\d+):\d+ \[\d+\] NCCL INFO .*comm 0x\w+ rank (?P<rank>\d+) n[rR]anks",
)
ELASTIC = r"torch[./]distributed[./](elastic|run\b|launch)"

TIMEOUT = (
    r"WorkNCCL\((SeqNum=(?P<number>\d+), )?OpType=(?P<operation>\w+)(, NumelIn=(?P<size>\d+))?"
    r".*(ran for|timed out)"
)
VIA_P2P = r" via P2P"
VIA_NETWORK = r" via NET/"
STORE_TIMEOUT = r"waitForInput: .* timed out after|Socket Timeout|wait timeout after|Timed out waiting \d+ms"
EPOCH_END = (
    r"(?i)(finished|end of|completed?|done with) epoch|epoch \d+ (finished|done|complete|ended)"
    r"|(dataloader|iterator|stream|shard|data) (is )?exhausted|ran out of (data|batches)"
)
_LONG = r"[\[<](\d+:\d\d:\d\d|[1-5]\d:\d\d|09:\d\d)[<,]"
"""A progress bar's time so far, or its time left."""
LONG_PREPARATION = (
    rf"{_LONG}.*(examples/s|s/ examples|ba/s|s/ba|ex/s|B/s)"
    rf"|(?i:prepar|preprocess|tokeniz|cach|extract|download).*\|.*{_LONG}"
)
FP16 = (
    r"""fp16['"]?(\s*[=:]\s*|\s+)(True|true|1)|--fp16( --|$)"""
    r"|[^b]float16|amp fp16|loss.scale|16-bits training: True"
)
BF16 = r"""bf16['"]?(\s*[=:]\s*|\s+)(True|true|1)|--bf16( --|$)|precision +(bf16|fp32)"""

ROUTINE = [
    PROGRESS,
    BAR,
    COLLAPSED_SCALE,
    *PHASE_LINES.values(),
    ELASTIC,
    EPOCH_END,
    LONG_PREPARATION,
    FP16,
    BF16,
]
"""These are too common to be a reason for parsing a block of a large log."""
NOTABLE = [
    *(FINISH, RESTART, NEW_ATTEMPT, STOPPED, WORKER_EXIT, TABLE_RANK, TABLE_EXIT, TASK_EXIT, TIMEOUT),
    *(VIA_P2P, VIA_NETWORK, *RANK_EXIT, *PID_RANKS),
]
TRACEBACK = r"Traceback \(most recent|[a-z](Error|Exception): "
