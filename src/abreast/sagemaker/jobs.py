"""Follows, stops and downloads a job that has been submitted."""

import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from botocore.exceptions import ConnectionError as UnreachableError
from botocore.exceptions import HTTPClientError

from abreast.diagnosis import diagnose
from abreast.errors import JobError, UsageError, printable
from abreast.ownership.model_folder import model_of_download
from abreast.redaction import redact
from abreast.sagemaker.account import FAILURES, Account, aws_errors, error_code, is_denial, split_uri
from abreast.sagemaker.container.job_spec import SECRET_VARIABLE
from abreast.sagemaker.findings import say
from abreast.sagemaker.secret_store import delete_secret

_ENDED = ("Completed", "Failed", "Stopped", "Deleting")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_SECONDS_FOR_LATE_LINES = 3.0
_MAX_OUTAGE_SECONDS = 15 * 60
_TIME_OUTS = {
    "MaxRuntimeExceeded": "it reached max_run. Raise max_run",
    "MaxWaitTimeExceeded": "it reached max_wait. Raise max_wait, or do without spot instances",
}

_LOG_GROUP = "/aws/sagemaker/TrainingJobs"


def with_fix(reason: str) -> str:
    """Add the fix to a failure of SageMaker itself. Failures in the container already have theirs."""
    found = diagnose(reason)
    is_sagemakers = found.cause.startswith("sagemaker-") and found.cause not in reason
    return f"{reason}\n{found.fix}" if is_sagemakers else reason


class TrainingJob:
    def __init__(self, name: str, account: Account) -> None:
        self.name = self.job_name = name
        self.account = account

    def command(self, verb: str) -> str:
        return f"abreast sagemaker {verb} {self.name} --region {self.account.region}"

    def _look_up(self) -> dict[str, Any] | None:
        try:
            return self.account.client("sagemaker").describe_training_job(TrainingJobName=self.name)
        except FAILURES as error:
            if error_code(error) in ("ResourceNotFound", "ValidationException"):
                return None
            raise

    def find(self) -> dict[str, Any] | None:
        with aws_errors(f"look up the job {self.name}", "sagemaker:DescribeTrainingJob"):
            return self._look_up()

    def describe(self) -> dict[str, Any]:
        """Return the response of DescribeTrainingJob."""
        if (description := self.find()) is None:
            raise UsageError(f"There is no job {self.name} in {self.account.region}. Check name and region.")
        return description

    def model_data(self) -> Any:
        uri = _model_uri(self.describe())
        if uri.endswith(".tar.gz"):
            return uri
        return {"S3DataSource": {"S3Uri": f"{uri}/", "S3DataType": "S3Prefix", "CompressionType": "None"}}

    def wait(self, logs: bool | str = True) -> None:
        """Follow the job to its end, and raise `JobError` unless it completed."""
        try:
            description = _Follower(self, logs not in (False, None, "None", "Rules")).follow()
        except KeyboardInterrupt:
            say("detached", f"{self.name} is still running, and is still billed.")
            say("follow", self.command("logs"))
            say("stop", self.command("stop"))
            raise
        self.conclude(description)

    def show_status(self) -> None:
        description = self.describe()
        say("status", _describe_stage(description))
        for metric in description.get("FinalMetricDataList", []):
            say("metric", f"{metric['MetricName']} {metric['Value']:.5g}")
        if description["TrainingJobStatus"] in _ENDED:
            self.conclude(description)

    def show_logs(self) -> None:
        """Print the log lines written so far."""
        follower = _Follower(self, True)
        with aws_errors(f"read the logs of {self.name}", "logs:DescribeLogStreams and logs:GetLogEvents"):
            follower.print_new_lines(self.describe())

    def stop(self) -> None:
        description = self.describe()
        if (status := description["TrainingJobStatus"]) == "InProgress":
            with aws_errors(f"stop the job {self.name}", "sagemaker:StopTrainingJob"):
                self.account.client("sagemaker").stop_training_job(TrainingJobName=self.name)
            say("stopping", f"{self.name} has two minutes to save its work.")
        else:
            say("status", f"{self.name} is already {status}.")
        self._discard_secret(description)

    def conclude(self, description: dict[str, Any]) -> None:
        """Clean up after a job that has ended, and raise `JobError` unless it completed."""
        self._discard_secret(description)
        if description.get("FailureReason", "").startswith("AlgorithmError"):
            say("output", f"Get every rank's log: {self.command('download')}")
        self.require_success(description)
        billed = description.get("BillableTimeInSeconds")
        billing = f" {billed:,} seconds are billed for each instance." if billed else ""
        say("done", f"{self.name} completed.{billing} Get the model: {self.command('download')}")

    def require_success(self, description: dict[str, Any]) -> None:
        status = description["TrainingJobStatus"]
        if status == "Failed":
            reason = description.get("FailureReason") or "SageMaker gives no reason."
            reason = reason.removeprefix("AlgorithmError: ")
            raise JobError(redact(f"The job {self.name} failed: {with_fix(reason)}"))
        if status != "Completed":
            transitions = description.get("SecondaryStatusTransitions", [])
            stages = [description.get("SecondaryStatus"), *(stage["Status"] for stage in transitions)]
            why = next((f": {_TIME_OUTS[stage]}" for stage in stages if stage in _TIME_OUTS), "")
            raise JobError(
                f"The job {self.name} was stopped before it finished{why}. If it kept checkpoints on S3, a "
                "new job with the same checkpoint_s3_uri goes on from them."
            )

    def _discard_secret(self, description: dict[str, Any]) -> None:
        secret = description.get("Environment", {}).get(SECRET_VARIABLE)
        if secret and (left := delete_secret(self.account, secret)):
            say("warning", left)


def _model_uri(description: dict[str, Any]) -> str:
    """Return the URI of the model's archive or folder, also while the job is still running."""
    output = description["OutputDataConfig"]
    name = "model" if output.get("CompressionType") == "NONE" else "model.tar.gz"
    usual = f"{output['S3OutputPath'].rstrip('/')}/{description['TrainingJobName']}/output/{name}"
    return (description.get("ModelArtifacts", {}).get("S3ModelArtifacts") or usual).rstrip("/")


def _describe_stage(description: dict[str, Any]) -> str:
    status, stage = description["TrainingJobStatus"], description.get("SecondaryStatus")
    latest = (description.get("SecondaryStatusTransitions") or [{}])[-1]
    message = latest.get("StatusMessage") if latest.get("Status") == stage else None
    return status + ("" if stage in (None, status) else f", {stage}") + (f": {message}" if message else "")


class _Follower:
    def __init__(self, job: TrainingJob, shows_logs: bool) -> None:
        self._job, self._stage = job, ""
        self._reader = _LogReader(job.account.client("logs"), job.name) if shows_logs else None

    def follow(self) -> dict[str, Any]:
        pause, last_answer, has_ended = _SHORTEST_PAUSE, time.monotonic(), False
        while True:
            had_ended, lines = has_ended, 0
            try:
                description = self._job._look_up() or self._job.describe()
                has_ended = description["TrainingJobStatus"] in _ENDED
                if not has_ended:
                    self._print_stage(description)
                lines = self._lines_if_allowed(description)
                last_answer = time.monotonic()
                # The last lines reach CloudWatch after the status has changed.
                if has_ended and (self._reader is None or (had_ended and not lines)):
                    return description
            except FAILURES as error:
                if not _is_transient(error) or time.monotonic() - last_answer > _MAX_OUTAGE_SECONDS:
                    raise JobError(
                        f"Lost track of {self._job.name}, which may still be running: {error}\n"
                        f"Follow it again: {self._job.command('logs')}"
                    ) from error
            pause = _SHORTEST_PAUSE if lines else min(1.3 * pause, _LONGEST_PAUSE)
            time.sleep(_SECONDS_FOR_LATE_LINES if has_ended else pause)

    def _print_stage(self, description: dict[str, Any]) -> None:
        if (stage := _describe_stage(description)) != self._stage:
            self._stage = stage
            say("status", stage)

    def _lines_if_allowed(self, description: dict[str, Any]) -> int:
        try:
            return self.print_new_lines(description)
        except FAILURES as error:
            if not is_denial(error):
                raise
            self._reader = None
            say("warning", "Showing no logs: that needs logs:DescribeLogStreams and logs:GetLogEvents.")
            return 0

    def print_new_lines(self, description: dict[str, Any]) -> int:
        names_hosts = description.get("ResourceConfig", {}).get("InstanceCount", 1) > 1
        count = 0
        for host, line in self._reader.new_lines() if self._reader else ():
            print((f"[{host}] " if names_hosts else "") + printable(redact(line)), flush=True)
            count += 1
        return count


def _is_transient(error: BaseException) -> bool:
    """Whether the error is throttling, a fault of the service, or a lost connection."""
    status = getattr(error, "response", None) or {}
    return (
        isinstance(error, UnreachableError | HTTPClientError)
        or error_code(error).startswith(("Throttl", "TooManyRequests", "LimitExceeded"))
        or status.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    )


@dataclass
class _LogCursor:
    token: str | None = None
    events_read: int = 0
    events_to_skip: int = 0


class _LogReader:
    def __init__(self, client: Any, job_name: str) -> None:
        self._client, self._prefix = client, f"{job_name}/"
        self._positions: dict[str, _LogCursor] = {}

    def new_lines(self) -> Iterator[tuple[str, str]]:
        """Yield (host, line) for each new line. After an error, the next call goes on from there."""
        for stream in self._streams():
            host = stream.removeprefix(self._prefix).rpartition("-")[0]
            for message in self._new_messages(stream, self._positions.setdefault(stream, _LogCursor())):
                yield host, message.replace("#011", "\t").replace("#015", "\n").strip("\n")

    def _streams(self) -> list[str]:
        """List the job's log streams anew, since a host's stream appears only once it has written."""
        pages = self._client.get_paginator("describe_log_streams").paginate(
            logGroupName=_LOG_GROUP, logStreamNamePrefix=self._prefix
        )
        try:
            names = [stream["logStreamName"] for page in pages for stream in page["logStreams"]]
        except FAILURES as error:
            if error_code(error) != "ResourceNotFoundException":  # an account's first job makes the group
                raise
            return []
        return sorted(names, key=lambda name: name.rpartition("-")[::-1])  # by the time that ends each name

    def _new_messages(self, stream: str, position: _LogCursor) -> Iterator[str]:
        """Yield a stream's new messages. A repeated token marks its end, and an empty page does not."""
        while True:
            token = {"nextToken": position.token} if position.token else {}
            try:
                page = self._client.get_log_events(
                    logGroupName=_LOG_GROUP, logStreamName=stream, startFromHead=True, **token
                )
            except FAILURES as error:
                if error_code(error) == "ResourceNotFoundException":
                    return
                if error_code(error) != "InvalidParameterException" or not token:
                    raise
                position.token, position.events_to_skip = None, position.events_read  # it lasts a day
                continue
            events = page["events"][position.events_to_skip :]
            position.events_to_skip -= len(page["events"]) - len(events)
            position.events_read += len(events)
            is_last, position.token = page["nextForwardToken"] == position.token, page["nextForwardToken"]
            yield from (event["message"] for event in events)
            if is_last:
                return


def download_outputs(job: TrainingJob, folder: Path, overwrite: bool) -> None:
    """Download the model into `folder`, and the logs and other output into its `output/`."""
    description = job.describe()
    if description["TrainingJobStatus"] not in _ENDED:
        raise UsageError(f"{job.name} is still running. Follow it: {job.command('logs')}")
    is_used = folder.is_dir() and any(folder.iterdir())
    if folder.is_file() or (is_used and not overwrite):
        raise UsageError(f"{folder} is not empty. Choose another output_dir, or add --overwrite_output_dir.")
    model = _model_uri(description)
    beside = model.rpartition("/")[0]
    try:
        with model_of_download(folder) if is_used else nullcontext(folder) as place:
            has_model = _fetch(job.account, model, place)
        has_output = _fetch(
            job.account, f"{beside}/output{'.tar.gz' if model.endswith('.gz') else ''}", folder / "output"
        )
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    if has_model:
        say("model", str(folder))
    if has_output:
        say("output", str(folder / "output"))
    job.require_success(description)
    if not has_model:
        raise JobError(f"There is no model in {model}. A script must save its model under SM_MODEL_DIR.")


def _fetch(account: Account, uri: str, folder: Path) -> bool:
    """Download and unpack `uri`, an archive or a folder, and return whether it held any file."""
    if not uri.endswith(".tar.gz"):
        return _fetch_folder(account, f"{uri}/", folder)
    if account.has_object(uri) is False:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # /tmp may be too small for a model
        account.download(uri, archive := Path(scratch, "archive"))
        try:
            with tarfile.open(archive) as opened:
                opened.extractall(folder, filter="data")
                return any(member.isfile() for member in opened)
        except (tarfile.TarError, EOFError) as error:
            raise JobError(f"{uri} cannot be unpacked: {error}") from error


def _fetch_folder(account: Account, uri: str, folder: Path) -> bool:
    bucket, prefix = split_uri(uri)
    with aws_errors(f"list {uri}", "s3:ListBucket"):
        pages = account.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        names = [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", [])]
    names = [name for name in names if name and not name.endswith("/")]
    for name in names:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise JobError(f"{uri}{name} would be written outside {folder}.")
        account.download(uri + name, folder / name)
    return bool(names)
