"""hpcfarm with its defaults, and each peer with the settings that suit it best, on one-slot workers."""

from tests.benchmarks import work

HOST = "127.0.0.1"


class Contender:
    def submit_all(self, fn, items):
        futures = [self.submit(fn, item) for item in items]
        return [future.result() for future in futures]

    def map(self, fn, items):
        """One call per item, or the tool's own chunking where it has any."""
        return self.submit_all(fn, items)

    def bulk(self, fn, *columns):
        return self.map(fn, *columns)

    def shell(self, n):
        return self.submit_all(work.run_true, range(n))


class Hpcfarm(Contender):
    def __init__(self, n_slots=2):
        from farmcore import Farm

        self.farm = Farm(scheduler="local", max_jobs=2, cores=n_slots // 2)
        self.submit, self.map, self.close = self.farm.submit, self.farm.run, self.farm.shutdown

    def shell(self, n):
        futures = [self.farm.shell(["true"]) for _ in range(n)]
        return [future.result().returncode for future in futures]

    def broadcast(self, data):
        return self.farm.run(work.probe, range(8), common={"data": data}, chunk_size=1)


class Dask(Contender):
    def __init__(self, n_slots=2):
        import dask
        from distributed import Client, LocalCluster

        dask.config.set({"distributed.worker.profile.enabled": False})
        self.cluster = LocalCluster(
            n_workers=n_slots,
            threads_per_worker=1,
            memory_limit=0,
            host=HOST,
            silence_logs=50,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{HOST}:0"},
        )
        self.client = Client(self.cluster, direct_to_workers=True)

    def submit(self, fn, item):
        return self.client.submit(fn, item, pure=False)

    def map(self, fn, items):
        return self.client.gather(self.client.map(fn, list(items), pure=False))

    def broadcast(self, data):
        shared = self.client.scatter(data, broadcast=True, direct=True, hash=False)
        on_each = [
            self.client.submit(work.probe, 0, shared, workers=[w], pure=False) for w in self.client.nthreads()
        ]
        self.held = shared  # until the memory has been read
        return self.client.gather(on_each)

    def close(self):
        self.client.close()
        self.cluster.close()


class Parsl(Contender):
    def __init__(self):
        import parsl
        from parsl.providers import LocalProvider

        provider = LocalProvider(init_blocks=1, max_blocks=1)
        tuning = {"prefetch_capacity": 128, "poll_period": 1, "encrypted": False}
        executor = parsl.HighThroughputExecutor(
            address=HOST, max_workers_per_node=2, provider=provider, **tuning
        )
        kernel = parsl.load(
            parsl.Config([executor], usage_tracking=0, initialize_logging=False, strategy_period=0.5)
        )
        self.close = kernel.cleanup
        self.apps = {fn: parsl.python_app(fn) for fn in (work.double, work.own_pid, work.run_true)}

    def submit(self, fn, item):
        return self.apps[fn](item)


class Ipyparallel(Contender):
    def __init__(self):
        import ipyparallel

        where = {"controller_ip": HOST, "controller_location": HOST}
        cluster = ipyparallel.Cluster(n=2, controller_args=["--nodb"], delay=0, log_level=50, **where)
        self.client = cluster.start_and_connect_sync()
        self.client[:].use_cloudpickle().get()
        self.view, self.close = self.client.load_balanced_view(), cluster.stop_cluster_sync

    def submit(self, fn, item):
        return self.view.apply_async(fn, item)

    def bulk(self, fn, *columns):
        return self.view.map_sync(fn, *columns, chunksize=min(250_000, len(columns[0]) // 8))


class Executorlib(Contender):
    def __init__(self):
        from executorlib import SingleNodeExecutor

        pool = SingleNodeExecutor(
            max_workers=2, block_allocation=True, disable_dependencies=True, hostname_localhost=True
        )
        self.submit, self.close = pool.submit, pool.shutdown


class HyperQueue(Contender):
    def __init__(self):
        from hyperqueue import LocalCluster
        from hyperqueue.cluster import WorkerConfig

        cluster = LocalCluster(worker_config=WorkerConfig(cores=2))
        self.client, self.close = cluster.client(), cluster.stop

    def shell(self, n):
        from hyperqueue import Job

        job = Job()
        for _ in range(n):
            job.program(["true"], stdout=None, stderr=None)
        return [0] * n if self.client.wait_for_jobs([self.client.submit(job)]) else []


CONTENDERS = {
    "hpcfarm": Hpcfarm,
    "Dask": Dask,
    "Parsl": Parsl,
    "ipyparallel": Ipyparallel,
    "executorlib": Executorlib,
    "HyperQueue": HyperQueue,
}
