"""Switches that keep Ray, cloud clients and the Hub's libraries from calling anything but their work."""

import os
import secrets

SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",  # A busy machine needs more than its minute.
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
}


def isolate(home):
    """Set the switches for this process and its children, with `home` as their home folder.

    Ray's head asks cloud metadata addresses unless the home folder holds a bootstrap config.
    """
    home.mkdir(parents=True, exist_ok=True)
    if not (config := home / "ray_bootstrap_config.yaml").exists():
        config.write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{os.environ['XDG_CACHE_HOME']}/huggingface")
    os.environ.pop("RAY_ADDRESS", None)
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    os.environ.update(SWITCHES, HOME=str(home))
