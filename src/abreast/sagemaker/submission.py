"""Submits a job: it checks everything, and only then uploads files and creates the job."""

import json
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from abreast.errors import UsageError
from abreast.sagemaker import bundle
from abreast.sagemaker.account import FAILURES, Account, aws_errors, error_code
from abreast.sagemaker.channels import Channels
from abreast.sagemaker.container import job_spec
from abreast.sagemaker.findings import Findings
from abreast.sagemaker.instances import check_instances, choose_image
from abreast.sagemaker.job_context import JobContext, JobProgram
from abreast.sagemaker.job_options import JobOptions
from abreast.sagemaker.jobs import TrainingJob, with_fix
from abreast.sagemaker.request import build_request, check_combinations, check_request, name_job
from abreast.sagemaker.secret_store import SECRET_PREFIX, SecretStore, delete_secret

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_UPLOADS_AT_ONCE = 3


@dataclass(frozen=True)
class Submission:
    ctx: JobContext
    request: dict[str, Any]

    def send(self) -> TrainingJob:
        ctx, account, request = self.ctx, self.ctx.account, self.request
        job = TrainingJob(ctx.name, account)
        with ctx.findings.collect_errors():
            if job.find():
                raise UsageError(_name_is_taken(job))
            self._upload()
            secret = request.get("Environment", {}).get(job_spec.SECRET_VARIABLE)
            if secret:
                secret = ctx.secrets.store(account, secret.rpartition(":")[2])
                request["Environment"][job_spec.SECRET_VARIABLE] = secret
            try:
                self._create(job)
            except UsageError:
                if secret and (left := delete_secret(account, secret)):
                    ctx.findings.warn(left)
                raise
        ctx.findings.say("job", f"{job.name}, in {account.region}")
        return job

    def _upload(self) -> None:
        ctx, uploads = self.ctx, self.ctx.channels.uploads
        ctx.account.provide_default_bucket()
        size = ByteSize(sum(file.stat().st_size for file in uploads.values())).human_readable(separator=" ")
        folder = posixpath.commonpath([uri.removeprefix("s3://") for uri in uploads])
        ctx.findings.say("upload", f"{len(uploads)} files, {size}, to s3://{folder}")
        ctx.account.client("s3")  # made here, since a session is not safe among threads
        upload = partial(ctx.account.upload, kms_key=ctx.options.output_kms_key)
        pool = ThreadPoolExecutor(_UPLOADS_AT_ONCE)
        try:
            list(pool.map(upload, uploads.values(), uploads))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _create(self, job: TrainingJob) -> None:
        with aws_errors("create the job", "sagemaker:CreateTrainingJob, and iam:PassRole on the job's role"):
            try:
                job.account.client("sagemaker").create_training_job(**self.request)
            except KeyboardInterrupt:
                self.ctx.findings.warn(f"The job may have been created. See: {job.command('status')}")
                raise
            except FAILURES as error:
                if error_code(error) == "ResourceInUse":  # also what a retry gets after a lost answer
                    if _sources(job.describe()) != _sources(self.request):
                        raise UsageError(_name_is_taken(job)) from error
                elif (fixed := with_fix(str(error))) != str(error):
                    raise UsageError(fixed) from error
                else:
                    raise


def _sources(job: dict[str, Any]) -> list[str]:
    channels = job.get("InputDataConfig", [])
    return [channel["DataSource"].get("S3DataSource", {}).get("S3Uri") for channel in channels]


def _name_is_taken(job: TrainingJob) -> str:
    return (
        f"A job named {job.name} already exists, and a name cannot be used twice. Choose another job_name, "
        f"or follow that job: {job.command('logs')}"
    )


@contextmanager
def prepare(program: JobProgram, options: JobOptions, inputs: Any, account: Account) -> Iterator[Submission]:
    """Check the job and build its request, without writing to AWS. One `UsageError` lists all problems."""
    secrets, environment = SecretStore(), _with_hub_token(options)
    secrets.search("environment", environment)
    program.find_secrets(secrets)
    findings = Findings(options.force, secrets.masked)
    with tempfile.TemporaryDirectory(prefix="abreast-") as folder:
        with findings.collect_errors():
            if not account.configured_region:
                findings.note(f"No AWS region is set, so this request is for {account.region}.")
            for problem in check_combinations(options):
                findings.refuse(problem)
            instances = check_instances(options, findings)
            image = choose_image(options, program.command, account.region, instances, findings)
            name, role = name_job(options), account.role_arn(options.role)
            output_path = options.output_path or account.default_location(role)
            # Of two submissions under one name, neither may touch the files or the secret of the other.
            attempt = uuid.uuid4().hex[:8]
            staging = f"{options.code_location or output_path}/{name}/input-{attempt}"
            channels = Channels(staging, account, findings)
            channels.add_inputs(inputs)
            ctx = JobContext(
                name,
                options,
                account,
                findings,
                secrets,
                instances,
                channels,
                output_path,
                environment,
                Path(folder),
            )
            public = _write_bundle(ctx, program.prepare(ctx))
            if secrets.is_needed:
                arn = _announce_secret(ctx, role, f"{SECRET_PREFIX}{name}-{attempt}")
                public[job_spec.SECRET_VARIABLE] = arn
            request = build_request(ctx, role, image, public, program.request_fields(ctx))
            for field in filter(lambda field: secrets.holds_secret(request[field]), request):
                raise UsageError(f"{field} holds a secret, which anyone who can describe the job could read.")
            for problem in check_request(request):
                findings.refuse(problem)
        with findings.collect_errors():
            program.check_memory(ctx)
        yield Submission(ctx, request)


def _with_hub_token(options: JobOptions) -> dict[str, str]:
    given = options.environment
    sources = [given] if options.enable_network_isolation else [given, os.environ]
    tokens = [source[name].strip() for source in sources for name in _TOKEN_VARIABLES if source.get(name)]
    return ({"HF_TOKEN": tokens[0]} if tokens else {}) | given


def _write_bundle(ctx: JobContext, spec: job_spec.JobSpec) -> dict[str, str]:
    """Add abreast's own channel, and return the variables that may be in the request."""
    secrets, channels, variables = ctx.secrets, ctx.channels, ctx.environment.items()
    for file in channels.uploads.values():
        if file.suffix != ".safetensors" and secrets.is_in_file(file):
            ctx.findings.refuse(f"{file} holds one of your secrets, and would be uploaded. Take it out.")
    private = {name: text for name, text in variables if secrets.holds_secret(text) or name == "HF_TOKEN"}
    files = ctx.bundle | {name: ctx.scratch / name for name in (job_spec.PACKAGE_FILE, job_spec.SPEC_FILE)}
    bundle.pack_abreast(files[job_spec.PACKAGE_FILE])
    min_torch = list(bundle.min_torch(spec.command))
    hidden = secrets.with_placeholders(asdict(replace(spec, environment=private, min_torch=min_torch)))
    files[job_spec.SPEC_FILE].write_text(json.dumps(hidden, indent=2))
    channels.add_files(job_spec.OWN_CHANNEL, files)
    channels.configs[job_spec.OWN_CHANNEL]["InputMode"] = "File"
    return {name: value for name, value in variables if name not in private}


def _announce_secret(ctx: JobContext, role: str, name: str) -> str:
    """Tell the user of the secret, and return its ARN without the suffix that Secrets Manager adds."""
    if ctx.options.enable_network_isolation:
        ctx.findings.refuse("With enable_network_isolation, the job cannot fetch its secrets. Drop one.")
    ctx.findings.note(
        f"Secrets travel by Secrets Manager, as {name}. The job's role needs "
        "secretsmanager:GetSecretValue on it."
    )
    _, partition, _, _, owner = [*role.split(":"), "", "", ""][:5]
    return f"arn:{partition}:secretsmanager:{ctx.account.region}:{owner}:secret:{name}"
