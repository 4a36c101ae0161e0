"""What a Trainer writes: the model, its metrics, its card, and their copies on the hub."""

import dataclasses
import json
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from transformers.modelcard import TrainingSummary
from transformers.trainer_pt_utils import metrics_format

from abreast.checkpoints.history import to_json
from abreast.checkpoints.locks import locked_folder
from abreast.cluster.ranks import join_ranks
from abreast.files import staged_in
from abreast.models.any_module import origin_of, write_module
from abreast.options import Settings
from abreast.ownership.ledger import Ledger
from abreast.ownership.model_folder import model_of_run, model_on_request
from abreast.ownership.names import CARD
from abreast.reporting.hub.model_files import folder_files, superseded_by
from abreast.reporting.hub.repository import RETRY_SECONDS, Repository
from abreast.scripts.supervise import tell
from abreast.frontends.placement import Placement

if TYPE_CHECKING:
    from transformers.trainer_callback import TrainerState

    from abreast.engine.engine import Engine

_NOT_UPLOADED = ["checkpoint-*", "checkpoints/*", ".*", "_*", "report.html"]
_NOT_UPLOADED += ["summary.json", "failure.json", "logs/rank-*.log"]  # their warnings may name local files


def _write_json(path: Path, content: Any) -> None:
    """The script has asked for this file by its name, so it is replaced, as by transformers."""
    text = json.dumps(content, indent=4, sort_keys=True, default=to_json) + "\n"
    Ledger(path.parent, "request").write(path.name, text, replacing=True)


def write_state(state: "TrainerState", folder: Path) -> None:
    _write_json(folder / "trainer_state.json", dataclasses.asdict(state))


class TrainerOutputs:
    """The part of `Trainer` that writes. Every rank may call its methods, and only the first one writes."""

    args: Any
    model: Any
    processing_class: Any
    data_collator: Any
    state: "TrainerState"
    engine: "Engine | None"
    callback_handler: Any
    control: Any
    lock_owner: str
    hub_model_id: str | None = None
    _upload: Future[Any] | None = None

    def is_world_process_zero(self) -> bool:
        return Placement.of(self.args).rank == 0

    def is_local_process_zero(self) -> bool:
        return Placement.of(self.args).local_rank == 0

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a `from_pretrained` folder. Under fsdp, every rank must call this."""
        folder, engine = Path(output_dir or self.args.output_dir), self.engine
        is_sharded = engine is not None and engine.runner.strategy.lockstep
        weights = engine.state.gather_weights() if engine and is_sharded else self.model.state_dict()
        if self.is_world_process_zero():
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if _internal_call and output_dir:  # a checkpoint
                staging = model_of_run(folder, is_alone=False)
            else:
                staging = model_on_request(folder, origin_of(self.model))
            with locked_folder(folder, self.lock_owner), staging as stage:
                write_module(self.model, weights, stage)
                if processor is not None:
                    processor.save_pretrained(stage)
        if is_sharded:
            join_ranks().barrier()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        if self.is_world_process_zero():
            shown = {name: str(value) for name, value in sorted(metrics_format(metrics).items())}
            names, values = (max(map(len, column), default=0) for column in (shown, shown.values()))
            lines = (f"  {name:<{names}} = {value:>{values}}" for name, value in shown.items())
            print(f"***** {split} metrics *****", *lines, sep="\n")

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if not self.is_world_process_zero():
            return
        folder = Path(self.args.output_dir)
        _write_json(folder / f"{split}_results.json", metrics)
        if combined:
            everything = folder / "all_results.json"
            _write_json(
                everything, (json.loads(everything.read_bytes()) if everything.exists() else {}) | metrics
            )

    def save_state(self, output_dir: str | Path | None = None) -> None:
        if self.is_world_process_zero():
            write_state(self.state, Path(output_dir or self.args.output_dir))

    def create_model_card(self, **facts: Any) -> None:
        """Write `README.md`. `facts` are those of transformers' method, such as `tags` and `dataset`."""
        if not self.is_world_process_zero():
            return
        folder = Path(self.args.output_dir)
        with staged_in(folder) as stage:
            (stage / CARD).write_text(TrainingSummary.from_trainer(self, **facts).to_model_card(), "utf-8")
            if hasattr(self.model, "create_or_update_model_card"):  # peft adds its own lines
                self.model.create_or_update_model_card(str(stage))
            if not Ledger(folder, "request").write(CARD, (stage / CARD).read_bytes()):
                tell(f"{folder / CARD} is kept, since you wrote or edited it. Delete it to get a new card.")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **facts: Any,
    ) -> Any:
        """Save the model with its card, and upload `output_dir` without its checkpoints."""
        if hasattr(self.callback_handler, "on_push_begin"):
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.finish_upload()
        self.init_hf_repo(token, private)
        self.create_model_card(**{"model_name": str(self.hub_model_id).rpartition("/")[2], **facts})
        upload = self._start_upload(Path(self.args.output_dir), commit_message, token, revision)
        return upload.result() if blocking else upload

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.hub_model_id is None and self.is_world_process_zero():
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = self._repository(token, None, private).id

    def _repository(self, token: str | None, revision: str | None, private: bool | None = None) -> Repository:
        args = self.args
        options = {"hub_model_id": self.hub_model_id or args.hub_model_id, "output_dir": args.output_dir}
        options |= {"token": token or args.hub_token, "hub_revision": revision or args.hub_revision}
        return Repository(
            Settings.model_validate(options | {"hub_private_repo": private}), RETRY_SECONDS, tell
        )

    def upload_checkpoint(self, folder: Path) -> None:
        """Start to upload the model of a checkpoint, if `hub_strategy` asks for that."""
        if self.args.push_to_hub and self.args.hub_strategy != "end" and self.is_world_process_zero():
            self.init_hf_repo()
            self._upload = self._start_upload(folder, f"Training in progress, step {self.state.global_step}")

    def finish_upload(self) -> None:
        """Wait for a checkpoint's upload. One that failed must not end the training."""
        upload, self._upload = self._upload, None
        if upload is not None and (error := upload.exception()):
            record = getattr(self, "record", None)
            (record.warn if record else tell)(f"A checkpoint was not uploaded: {error}")

    def _start_upload(
        self, folder: Path, message: str | None, token: str | None = None, revision: str | None = None
    ) -> Future[Any]:
        def upload() -> Any:
            files = folder_files(folder, _NOT_UPLOADED)
            return self._repository(token, revision).commit(message or "Upload", files, superseded_by(files))

        return huggingface_hub.HfApi().run_as_future(upload)
