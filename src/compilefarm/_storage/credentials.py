"""A bucket's credentials. obstore alone reads few of the places that its owner's own library does."""

import contextlib
from typing import Any

from .._unmocked import os


def find(scheme: str) -> tuple[dict[str, Any], str]:
    """Options for obstore's store, and in words where the credentials are looked for."""
    if scheme == "s3":
        with contextlib.suppress(ImportError):
            if "AWS_ACCESS_KEY_ID" not in os.environ and "AWS_SKIP_SIGNATURE" not in os.environ:
                return _from_boto3(), "where boto3 looks: AWS_ variables, ~/.aws, SSO and the machine's role"
        return {}, "in AWS_ variables and the machine's role. With boto3 installed and no key set, ~/.aws counts too"
    if scheme == "gs":
        with contextlib.suppress(ImportError):
            if not any(name.startswith(("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE")) for name in os.environ):
                return _from_google_auth(), "where google-auth looks for default credentials"
        return {}, "in GOOGLE_ variables and the machine's account. For a keyless login, install google-auth[requests]"
    return {}, ""


def _from_boto3() -> dict[str, Any]:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    return {"credential_provider": Boto3CredentialProvider(session)} if session.get_credentials() else {}


def _from_google_auth() -> dict[str, Any]:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    with contextlib.suppress(google.auth.exceptions.DefaultCredentialsError):
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/devstorage.read_write"])
        return {"credential_provider": GoogleCredentialProvider(credentials)}
    return {}
