import pytest

from farmcore import SubmitError
from farmcore.resources import Shape
from farmcore.schedulers.partitions import fit, parse_nodes
from tests.schedulers.sites import on, request, wait_for_state

GB = 1 << 30
NODES = parse_nodes(
    """\
cpu*|30:00|32|65536|(null)
cpu*|30:00|8|524288|(null)
gpu|2-00:00:00|16|131072|gpu:a100:2(S:0-1),gpu:v100:1,shard:8
old|infinite|4|1|(null)
"""
)


@pytest.mark.parametrize(
    ("least", "queue", "message"),
    [
        (
            Shape(walltime_s=3600),
            "cpu",
            r"needs 1 h, .* \(cpu: 30 min\). Set queue to one that can: gpu, old",
        ),
        (Shape(cores=64), "", r"needs 64 cores, .* any partition .*cpu: 32 cores.* Ask for less"),
        (Shape(cores=32, memory_bytes=256 * GB), "cpu", "cpu: 32 cores, 64 GB; cpu: 8 cores, 256 GB"),
        (Shape(gpus=4), "gpu", r"needs 4 GPUs, .*gpu: 3 GPUs"),
        (Shape(gpus=1), "cpu", r"\(cpu: no GPU\)"),
    ],
)
def test_what_no_node_can_give_is_refused_with_both_numbers(least, queue, message):
    with pytest.raises(SubmitError, match=message):
        fit(least, least, queue, NODES)


@pytest.mark.parametrize(
    ("shape", "queue"),
    [
        (Shape(gpus=3), ""),
        (Shape(memory_bytes=9 * GB), "old"),
        (Shape(cores=99), "hidden"),
        (Shape(walltime_s=3600, directives=("--qos=long",)), "cpu"),
    ],
)
def test_what_may_run_is_left_alone(shape, queue):
    assert fit(shape, shape, queue, NODES) == (shape, "")


@on("slurm")
def test_a_job_is_trimmed_to_its_partition_and_tells_its_time(site):
    scheduler = site.scheduler(queue="short", walltime="2h")
    scheduler.warn = (warnings := []).append
    with pytest.raises(SubmitError, match=r"needs 1 h.*5 min"):
        scheduler.submit(request(scheduler, least=Shape(walltime_s=3600)))
    assert scheduler.find_jobs() == []
    ids = scheduler.submit(request(scheduler, command=("sleep", "200")))
    [status] = wait_for_state(scheduler, ids, "running")
    assert 100 < status.seconds_left <= 300
    assert warnings == [
        "No node of partition short can give 2 h, queue short, so jobs ask for 5 min, queue short"
    ]
