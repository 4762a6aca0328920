"""Kills, freezes and link cuts during one run: `unshare -n python -m tests.farm.chaos CALLS FAULTS FOLDER`.

The master sits in the namespace that this is started in, and each worker in one of three more, behind a link.
"""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from farmcore import Farm
from tests.support import is_gone, wait_until

MASTER = "198.18.0.1"
LOST_AFTER_S = 3


def work(x, last, all_struck):
    while x == last and not all_struck.exists():  # so that every fault falls within the run
        time.sleep(0.02)
    time.sleep(0.0001)
    return x * x % 1009, random.getrandbits(30)


def sh(command):
    subprocess.run(command, shell=True, check=True)


def make_hosts(stack):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "start this in a network namespace of its own"
    )
    sh(f"ip link set lo up; ip link add hub type bridge; ip addr add {MASTER}/24 dev hub; ip link set hub up")
    hosts = [subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE) for _ in range(3)]
    for n, host in enumerate(map(stack.enter_context, hosts)):
        wait_until(
            lambda pid=host.pid: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        )
        sh(f"ip link add link{n} type veth peer name eth netns {host.pid}; ip link set link{n} master hub up")
        sh(f"nsenter -t {host.pid} -n sh -c 'ip addr add 198.18.0.{n + 2}/24 dev eth; ip link set eth up'")
    return [host.pid for host in hosts]


def processes(mark):
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if mark in " ".join(child.cmdline()):
                found.append(child)
    return found


def strike(rng, timers):
    """One fault. Some freezes and cuts outlast the lease, and some do not."""
    kind, seconds = rng.choice(["kill slot", "kill worker", "freeze", "cut"]), rng.choice([0.3, 0.3, 2, 7])
    found = wait_until(lambda: processes("worker.slot" if kind == "kill slot" else "-m farmcore.worker"))
    victim = found[int(rng.random() * len(found))]  # `choice` would let their number change the later faults

    def send(number, targets):
        for target in targets:
            with contextlib.suppress(psutil.Error):
                target.send_signal(number)

    if kind == "cut":
        link = f"link{rng.randrange(3)}"
        sh(f"ip link set {link} nomaster")  # packets vanish, and nobody is told
        timers.append(threading.Timer(seconds, sh, [f"ip link set {link} master hub"]))
    elif kind == "freeze":
        targets = [victim]
        with contextlib.suppress(psutil.Error):
            targets += victim.children()
        send(signal.SIGSTOP, targets)
        timers.append(threading.Timer(seconds, send, [signal.SIGCONT, targets]))
    else:
        send(signal.SIGKILL, [victim])
        return kind
    timers[-1].start()
    return kind


def main(n_calls, n_faults, folder):
    rng, timers, struck, seen = random.Random(n_faults), [], Counter(), set()
    with contextlib.ExitStack() as stack:
        python = Path(folder, "python")
        pids = " ".join(map(str, make_hosts(stack)))
        python.write_text(
            f'#!/bin/bash\nh=({pids})\nexec nsenter -t ${{h[$5 % 3]}} -n {sys.executable} "$@"\n'
        )
        python.chmod(0o755)
        settings = {
            "max_jobs": 3,
            "cores": 2,
            "lost_after": LOST_AFTER_S,
            "address": MASTER,
            "run_dir": folder,
        }
        farm = stack.enter_context(Farm(scheduler="local", python=str(python), progress=False, **settings))
        events = Counter()
        farm.subscribe(lambda event: events.update([event.kind]))

        all_struck = Path(folder, "all-struck")

        def torment():
            for n in range(1, n_faults + 1):
                wait_until(lambda n=n: farm.status().n_done >= 0.9 * n_calls * n / n_faults, 200)
                seen.update(process.pid for process in processes("farmcore.worker"))
                struck[strike(rng, timers)] += 1
            all_struck.touch()

        thread = threading.Thread(target=torment, daemon=True)
        thread.start()
        common = {"last": n_calls - 1, "all_struck": all_struck}
        results = farm.run(work, range(n_calls), common=common, seed=1, retries=n_faults)
        for each in (thread, *timers):
            each.join()
    wait_until(lambda: all(map(is_gone, seen)))
    with Farm(scheduler="serial") as serial:
        expected = serial.run(lambda x: (x * x % 1009, random.getrandbits(30)), range(n_calls), seed=1)
    assert results == expected and farm.status().n_done == n_calls
    assert len(struck) == 4, "a kind of fault is missing"
    print(f"{struck.total()} faults struck {dict(struck)}; events {dict(events)}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
