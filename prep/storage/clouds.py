"""Reaching a bucket: each cloud's endpoint, region and credentials, found as its own tools find them."""

import os
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from prep.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, RetryConfig, S3Credential

RETRIES: "RetryConfig" = {
    "max_retries": 20,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(milliseconds=200), "max_backoff": timedelta(seconds=15), "base": 2},
}
CLIENT: "ClientConfig" = {
    "allow_http": True,  # Only an endpoint that the user names is ever plain HTTP.
    "timeout": timedelta(minutes=10),  # The default of 30 s is too short for a large range on a slow line.
    "read_timeout": timedelta(minutes=2),
}
AWS_KEYS_KEPT = timedelta(minutes=9)
"""botocore renews temporary keys ten minutes before they expire."""
AZURE_CREDENTIALS = ("_KEY", "_TOKEN", "_SECRET", "_TOKEN_FILE", "_CREDENTIAL_TYPE", "_USE_AZURE_CLI")


@dataclass(frozen=True)
class Bucket:
    client: "ObjectStore"
    when_refused: str
    """The remedy."""


@cache
def connect(scheme: str, name: str) -> Bucket:
    try:
        return {"s3": _s3, "gs": _google, "az": _azure}[scheme](name)
    except (exceptions.BaseError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"{scheme}://{name} cannot be reached: {cause}. Check that cloud's variables."
        ) from None


def _s3(name: str) -> Bucket:
    # obstore's own chain knows nothing of profiles, single sign-on or assumed roles.
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session()
        credentials, profile = session.get_credentials(), session.get_scoped_config()
        if credentials:
            credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise UserError(
            f"The AWS credentials cannot be used: {error}. Check AWS_PROFILE, or log in."
        ) from None

    def current_keys() -> "S3Credential":
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + AWS_KEYS_KEPT,
        }

    settings: dict[str, Any] = {
        "region": os.environ.get("AWS_REGION") or session.get_config_variable("region"),
        "endpoint": os.environ.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url"),
        **({"credential_provider": current_keys} if credentials else {"skip_signature": True}),
    }
    settings = {key: value for key, value in settings.items() if value}
    return Bucket(
        S3Store(name, client_options=CLIENT, retry_config=RETRIES, **settings),
        f"The AWS credentials came from {credentials.method}: check them, and what they may do there."
        if credentials
        else "No AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret.",
    )


def _google(name: str) -> Bucket:
    return Bucket(
        GCSStore(name, client_options=CLIENT, retry_config=RETRIES),
        "Check GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`, and its roles.",
    )


def _azure(name: str) -> Bucket:
    is_given = any(key.startswith("AZURE_") and key.endswith(AZURE_CREDENTIALS) for key in os.environ)
    is_logged_in = shutil.which("az") and (Path.home() / ".azure" / "azureProfile.json").exists()
    settings: dict[str, Any] = {"use_azure_cli": True} if is_logged_in and not is_given else {}
    return Bucket(
        AzureStore(name, client_options=CLIENT, retry_config=RETRIES, **settings),
        "Check AZURE_STORAGE_ACCOUNT_NAME, and the key, token or identity (`az login`) that goes with it.",
    )
