import psutil
import pytest

from farmcore import SubmitError
from farmcore.resources import Shape
from farmcore.schedulers.nodes import fit
from farmcore.schedulers.slurm import parse_nodes
from tests.schedulers.sites import QUEUEING, on, request, wait_for_state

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
        (Shape(cores=64), "", r"needs 64 cores, .*cpu: 32 cores.* Ask for less"),
        (Shape(cores=32, memory_bytes=256 * GB), "cpu", "cpu: 32 cores, 64 GB; cpu: 8 cores, 256 GB"),
        (Shape(gpus=4), "gpu", r"needs 4 GPUs, .*gpu: 3 GPUs"),
        (Shape(gpus=1), "cpu", r"\(cpu: no GPU\)"),
    ],
)
def test_what_no_node_can_give_is_refused_with_both_numbers(least, queue, message):
    with pytest.raises(SubmitError, match=message):
        fit(least, least, NODES, queue)


@pytest.mark.parametrize(
    ("shape", "queue"),
    [
        (Shape(gpus=3), ""),
        (Shape(memory_bytes=9 * GB), "old"),
        (Shape(cores=99), "hidden"),
    ],
)
def test_what_may_run_is_left_alone(shape, queue):
    assert fit(shape, shape, NODES, queue) == (shape, "")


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
        "No node of queue short can give 2 h, queue short, so jobs ask for 5 min, queue short"
    ]


@on(*QUEUEING)
def test_every_scheduler_refuses_what_fits_no_node_and_trims_what_was_rounded_up(site):
    def submit(**settings):
        scheduler = site.scheduler(**settings)
        return scheduler.submit(request(scheduler, least=scheduler.ordinary(), command=("true",)))

    with pytest.raises(SubmitError, match=r"needs 999 cores, .*(16|48) cores.* check_nodes"):
        submit(cores=999)
    with pytest.raises(SubmitError, match=r"needs 90 TB, .*\d GB"):
        submit(memory="90TB")
    if site.name in ("lsf", "pbs", "torque"):
        with pytest.raises(SubmitError, match=r"(hard|resource) limit"):
            submit(queue="short", walltime="1h")

    scheduler = site.scheduler(cores=999, memory="90TB")
    scheduler.warn = (warnings := []).append
    fitted = scheduler.fitted(request(scheduler, least=Shape(cores=2, memory_bytes=GB)))
    node_bytes = psutil.virtual_memory().total if site.name == "sge" else 64 * GB
    assert fitted.shape.cores in (16, 48) and GB <= fitted.shape.memory_bytes < node_bytes
    assert len(warnings) == 1
    assert (
        f"FARMCORE_MEMORY={fitted.shape.memory_bytes}" in scheduler.script(fitted)
    ) != scheduler.tells_memory


@on("slurm")
@pytest.mark.parametrize(
    "settings",
    [
        {"cores": 999, "check_nodes": False},
        {"memory": "90TB", "directives": "--mem=1G"},
        {"queue": "short", "walltime": "1h", "directives": "--qos=urgent"},
        {"queue": "short", "walltime": "1h", "directives": "-p main"},
    ],
)
def test_what_the_listed_nodes_do_not_settle_is_left_to_the_scheduler(site, settings):
    scheduler = site.scheduler(**settings)
    asked = request(scheduler, least=scheduler.ordinary())
    assert scheduler.fitted(asked) == asked


@on("sge")
def test_grid_engines_time_limit_is_the_longest_among_a_queues_hosts(site):
    limits = r"h_rt                  01:00:00,[big=02:00:00], \\\n                      [@old=00:10:00]"
    site.command("qconf", f"$real \"$@\" | sed 's/^h_rt .*/{limits}/'")
    scheduler = site.scheduler(walltime="3h")
    with pytest.raises(SubmitError, match=r"needs 3 h, .*\(all.q: 2 h\)"):
        scheduler.fitted(request(scheduler, least=scheduler.ordinary()))


@on("lsf", "pbs")
def test_a_time_that_was_rounded_past_a_hidden_limit_is_asked_for_again_as_needed(site):
    scheduler = site.scheduler(queue="short", walltime="30m")
    scheduler.warn = (warnings := []).append
    ids = scheduler.submit(request(scheduler, least=Shape(walltime_s=240), command=("sleep", "200")))
    [status] = wait_for_state(scheduler, ids, "running")
    assert status.seconds_left <= 240 and "so jobs ask for 4 min" in warnings[0]
    scheduler.cancel(ids)
