import os

import pytest

from farmcore import environment_with
from snakemake_executor_plugin_hpcfarm import variables


@pytest.mark.parametrize(
    ("own", "expected"),
    [("/node/bin", "/tools:/node/bin"), ("/module:/tools:/bin", "/module:/tools:/bin"), ("", "/tools:/bin")],
)
def test_the_workflows_changes_spare_the_nodes_own_variables(monkeypatch, own, expected):
    monkeypatch.setattr(variables, "_AT_START", {"PATH": "/bin", "HOST": "login", "GONE": "1", "KEY": "k"})
    monkeypatch.setattr(os, "environ", {"PATH": "/tools:/bin", "HOST": "login", "NEW": "2", "KEY": "k"})
    changes = variables.Changes.since_start({"KEY": "k"})
    monkeypatch.setattr(os, "environ", {"PATH": own, "HOST": "node", "GONE": "1"})
    found = environment_with(changes.for_this_node())
    assert found == {"PATH": expected, "HOST": "node", "NEW": "2", "KEY": "k"}
