"""What no job could give is refused by its rule's name, before any job is queued."""

import pytest

from tests.snakemake_executor.helper import LOCAL_FARM, SLURM_FARM, make, snakemake

# The old `size` would ask for too much, but it is to be made anew.
CHAIN = """
    rule all:
        input: expand("last/{name}", name=["a", "large", "z"])
    rule first:
        output: "size"
        shell: "echo 100 > {output}"
    rule by_input:
        input: "size"
        output: "middle"
        resources: mem_mb=lambda wildcards, input: int(Path(input[0]).read_text())
        shell: "touch {output}"
    rule last:
        input: "middle"
        output: "last/{name}"
        resources: RESOURCES
        shell: "touch {output}"
"""


@pytest.mark.parametrize(
    ("arguments", "resources", "message"),
    [
        pytest.param(
            SLURM_FARM,
            'mem_mb=lambda wildcards: 900_000 if wildcards.name == "large" else 100',
            "more than a node can give",
            marks=pytest.mark.testbed("slurm"),
        ),
        pytest.param(
            (*SLURM_FARM, "--set-resources", "last:slurm_partition=nowhere"),
            "runtime=5",
            "Invalid partition",
            marks=pytest.mark.testbed("slurm"),
        ),
        ((*LOCAL_FARM, "--hpcfarm-cores", "1", "--hpcfarm-max-cores", "1"), "threads=2", "max_cores is 1"),
    ],
)
def test_a_late_rule_that_cannot_run_stops_the_run_at_its_start(tmp_path, arguments, resources, message):
    folder = make(tmp_path / "run", CHAIN.replace("RESOURCES", resources))
    (folder / "size").write_text("99000000")
    log = snakemake(folder, *arguments, "--forceall", returncode=1)
    assert "hpcfarm: rule last cannot run" in log and message in log
    assert "Submitted job" not in log and "Traceback" not in log
    assert (folder / "size").read_text() == "99000000"
