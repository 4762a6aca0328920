import pytest

from farmcore import Farm
from snakemake_executor_plugin_hpcfarm import node
from snakemake_executor_plugin_hpcfarm.tasks import Fork, Task
from snakemake_executor_plugin_hpcfarm.variables import Changes
from tests.snakemake_executor.helper import ARGV

SNAKEFILE = """
{top}
PARSER = os.readlink("/proc/self")
rule say:
    output: "said/{{n}}"
    run:
        Path(output[0]).write_text(str({said}) + " " + PARSER)
"""


@pytest.fixture(scope="module")
def slot():
    with Farm(scheduler="local", cores=1) as farm:
        yield farm


@pytest.fixture
def run_jobs(slot, tmp_path):
    """Runs three jobs, and returns what each said and how many parses there were."""

    def run(top, said, between=lambda: None):
        (tmp_path / "Snakefile").write_text(SNAKEFILE.format(top=top, said=said))
        for n in "012":
            fork = Fork(ARGV, 1, [("say", {"n": n})], 1, None, [], [])
            outcome = slot.submit(
                node.run, Task(fork, str(tmp_path), Changes({}, {}), [], [], 1, "")
            ).result()
            assert outcome.returncode == 0, outcome.output
            between()
        said, parses = zip(*((tmp_path / "said" / n).read_text().rsplit(" ", 1) for n in "012"), strict=True)
        return list(said), len(set(parses))

    return run
