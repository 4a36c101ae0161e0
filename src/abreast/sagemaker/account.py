"""The user's AWS account, through boto3."""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from abreast.errors import UsageError

try:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
except ImportError as error:
    raise UsageError(
        'SageMaker needs boto3. In a clone of abreast, run: pip install ".[sagemaker]"'
    ) from error

FAILURES = (BotoCoreError, ClientError, boto3.exceptions.Boto3Error)
_CONFIG = Config(retries={"mode": "standard", "max_attempts": 10}, max_pool_connections=32)
_NOTEBOOK_METADATA = Path("/opt/ml/metadata/resource-metadata.json")
_STALE_CREDENTIALS = re.compile(
    "Expired|InvalidClientTokenId|UnrecognizedClient|InvalidAccessKeyId|Signature"
)


def error_code(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, ClientError) else ""


def is_denial(error: BaseException) -> bool:
    return error_code(error).startswith(("AccessDenied", "403"))


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def aws_errors(doing: str, permissions: str) -> Iterator[None]:
    """Turn an error of AWS into a `UsageError`: "Cannot `doing`", with the `permissions` that it needs."""
    try:
        yield
    except FAILURES as error:
        fix = ""
        if isinstance(error, NoCredentialsError) or _STALE_CREDENTIALS.search(error_code(error)):
            fix = "\nLog in to AWS, as with `aws configure` or `aws sso login`, or set AWS_PROFILE."
        elif is_denial(error) or "AccessDenied" in str(error):
            fix = f"\nYour own credentials, not the job's role, need {permissions}."
        raise UsageError(f"Cannot {doing}: {error}{fix}") from error


class Account:
    def __init__(
        self, session: Any = None, region: str | None = None, bucket: str | None = None, offline: bool = False
    ) -> None:
        """`session` is boto3's, or that of either SageMaker SDK. An `offline` account makes no call."""
        with aws_errors("read your AWS configuration", ""):
            self._session = getattr(session, "boto_session", session) or boto3.Session()
        if not hasattr(self._session, "client"):
            raise UsageError("sagemaker_session should be a sagemaker.Session or a boto3.Session.")
        self._sdk_session, self._bucket, self.offline = session, bucket, offline
        self.configured_region = region or self._session.region_name or os.environ.get("AWS_REGION")
        self.region = self.configured_region or "us-east-1"
        if not self.configured_region and not offline:
            raise UsageError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.")
        self.client = functools.cache(self._client)
        self._own_bucket: tuple[str, str] | None = None

    def _client(self, service: str) -> Any:
        assert not self.offline
        with aws_errors("reach AWS", ""):
            return self._session.client(service, region_name=self.region, config=_CONFIG)

    def role_arn(self, role: str) -> str:
        if role.startswith("arn:"):
            return role
        if self.offline:
            raise UsageError(f"A dry run cannot look up the role {role!r}. Give its ARN.")
        with aws_errors(f"look up the role {role!r}, which is not an ARN", "iam:GetRole"):
            return self.client("iam").get_role(RoleName=role)["Role"]["Arn"]

    def own_role(self) -> str:
        """The role that this process runs as."""
        with suppress(FileNotFoundError):
            if role := json.loads(_NOTEBOOK_METADATA.read_bytes()).get("ExecutionRoleArn"):
                return role
        with aws_errors("find your AWS identity", "sts:GetCallerIdentity"):
            identity = self.client("sts").get_caller_identity()["Arn"]
        assumed = re.fullmatch(r"arn:([\w-]+):sts::(\d+):assumed-role/([^/]+)/.*", identity)
        if not assumed:
            raise UsageError(
                f"Your AWS identity {identity} is not a role, so it cannot be a job's. Give role the ARN "
                "of one that SageMaker may assume."
            )
        partition, account, name = assumed.groups()
        try:
            return self.client("iam").get_role(RoleName=name)["Role"]["Arn"]
        except ClientError:  # only IAM knows a role's path, but the console's roles all have the same
            path = "service-role/" if name.startswith("AmazonSageMaker-ExecutionRole") else ""
            return f"arn:{partition}:iam::{account}:role/{path}{name}"

    def default_location(self, role_arn: str) -> str:
        if self._bucket:
            return f"s3://{self._bucket.removeprefix('s3://')}".rstrip("/")
        if hasattr(self._sdk_session, "default_bucket"):
            prefix = getattr(self._sdk_session, "default_bucket_prefix", None) or ""
            return f"s3://{self._sdk_session.default_bucket()}/{prefix}".rstrip("/")
        owner = "".join(role_arn.split(":")[4:5])
        self._own_bucket = (f"sagemaker-{self.region}-{owner}", owner)
        return f"s3://{self._own_bucket[0]}"

    def provide_default_bucket(self) -> None:
        if self._own_bucket is None:
            return
        (name, owner), s3 = self._own_bucket, self.client("s3")
        with aws_errors(
            f"use the bucket {name} (give another with --bucket)", "s3:ListBucket, s3:CreateBucket"
        ):
            try:
                s3.head_bucket(Bucket=name, ExpectedBucketOwner=owner)  # anyone could have taken the name
            except ClientError as error:
                if error_code(error) not in ("404", "NoSuchBucket"):
                    raise
                place = {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
                s3.create_bucket(Bucket=name, **({} if self.region == "us-east-1" else place))

    def first_keys(self, uri: str, count: int = 1) -> list[str] | None:
        """Return the first keys under `uri`, or None if we may not list them (the job's role still may)."""
        if self.offline:
            return None
        bucket, prefix = split_uri(uri)
        with aws_errors(f"list {uri}", "s3:ListBucket"):
            try:
                listing = self.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=count)
            except ClientError as error:
                if is_denial(error):
                    return None
                if error_code(error) == "NoSuchBucket" and self._own_bucket and bucket == self._own_bucket[0]:
                    return []  # it is made when the job is sent
                raise
        return [entry["Key"] for entry in listing.get("Contents", [])]

    def has_object(self, uri: str) -> bool | None:
        keys = self.first_keys(uri)
        return None if keys is None else keys == [split_uri(uri)[1]]

    def upload(self, file: Path, uri: str, kms_key: str | None) -> None:
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else None
        with aws_errors(f"upload to {uri}", "s3:PutObject"):
            self.client("s3").upload_file(str(file), *split_uri(uri), ExtraArgs=encryption)

    def download(self, uri: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with aws_errors(f"download {uri}", "s3:GetObject"):
            self.client("s3").download_file(*split_uri(uri), str(file))
