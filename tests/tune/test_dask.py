import os
import signal
import threading

import pytest

from tests.tune.helpers import lines_of, tiled, tune


@pytest.mark.needs("dask")
def test_a_cluster_loses_a_worker_midway(log):
    from distributed import Client, LocalCluster

    def kill_a_busy_worker():
        while not finished.wait(0.01):
            if log.exists() and log.read_text().count("\n") >= 3:
                for address, tasks in client.processing().items():
                    if tasks:
                        os.kill(processes[address], signal.SIGKILL)
                        killed.append(log.read_text().count("\n"))
                        return

    # With its default, the scheduler would serve HTTP on every interface.
    cluster = LocalCluster(2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        processes, finished, killed = client.run(os.getpid), threading.Event(), []
        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        try:
            result = tune(tiled, trials=12, search="random", executor=client.get_executor(), log=log)
        finally:
            finished.set()
            killer.join()
    assert killed and killed[0] < 12
    assert [trial.outcome for trial in result.trials if trial.outcome != "duplicate"] == ["ok"] * 12
    assert len(lines_of(log, "trial")) == len(result.trials) and len(lines_of(log, "choice")) == 1
