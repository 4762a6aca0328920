"""What Airflow learns of this provider at start. Nothing here may import Airflow."""

from dataclasses import fields
from typing import Any

from farmcore import Settings, __version__

_PACKAGE = "airflow_provider_hpcfarm"

OWN_FIELDS = {
    "key_file": "Path of the SSH private key, on Airflow's workers and triggerers.",
    "private_key": "The SSH private key itself, without a passphrase.",
    "host_key": "The login node's public key, as ssh-keyscan prints it. Unset: known_hosts must have it.",
    "link": "The address behind a task's link, with {host} and {folder}. Unset: sftp:// or file://.",
}
"""The connection's extra fields that are not settings of the farm."""


def _field(name: str, description: str) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": ["string", "null"]}
    if name == "private_key":
        schema["format"] = "password"
    elif name in ("setup", "directives", "host_key"):
        schema["format"] = "multiline"
    return {"label": name, "description": description, "schema": schema}


def get_provider_info() -> dict[str, Any]:
    settings = {item.name: item.metadata["help"] for item in fields(Settings) if item.name != "via"}
    connection = {
        "connection-type": "hpcfarm",
        "hook-class-name": f"{_PACKAGE}.hook.HPCFarmHook",
        "hook-name": "hpcfarm",
        "conn-fields": {name: _field(name, text) for name, text in (OWN_FIELDS | settings).items()},
        "ui-field-behaviour": {
            "hidden-fields": ["schema", "password"],
            "relabeling": {"host": "Login node", "login": "User"},
            "placeholders": {"host": "Empty if Airflow runs on the cluster"},
        },
    }
    return {
        "package-name": "hpcfarm",
        "name": "hpcfarm",
        "description": "Map a function over many items on a few warm batch jobs.",
        "versions": [__version__],
        "operators": [{"integration-name": "hpcfarm", "python-modules": [f"{_PACKAGE}.operators"]}],
        "hooks": [{"integration-name": "hpcfarm", "python-modules": [f"{_PACKAGE}.hook"]}],
        "triggers": [{"integration-name": "hpcfarm", "python-modules": [f"{_PACKAGE}.trigger"]}],
        "task-decorators": [{"name": "hpc_map", "class-name": f"{_PACKAGE}.decorator.hpc_map"}],
        "extra-links": [f"{_PACKAGE}.operators.RunLink"],
        "connection-types": [connection],
    }
