import os
import signal
from concurrent.futures import ThreadPoolExecutor

from conftest import eventually, fork, usage


def count(job, tx):
    tx.add(f"done/{job.payload['n']:02}", 1)


def test_each_job_commits_once_across_a_restart(daemon, d):
    jobs = d.queue("jobs")
    for n in [*range(40), 0]:
        jobs.put({"n": n}, key=f"put-{n}")

    def work(job, tx):
        count(job, tx)
        if job.payload["n"] == 20 and job.attempt == 1:
            daemon.restart()

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(jobs.work, work, idle=0.2) for _ in range(3)]
        done = sum(worker.result() for worker in workers)
    while usage(d)["effects"]:
        done += jobs.work(work, idle=0.2)
    assert (done, list(d.scan("done/").values())) == (40, [1] * 40)


def test_a_dead_workers_job_comes_back(d):
    jobs, attempts = d.queue("jobs"), []
    key = jobs.put({"n": 1})
    os.waitpid(fork(lambda: jobs.work(lambda *_: os.kill(os.getpid(), signal.SIGKILL), lease=0.2)), 0)
    jobs.work(lambda job, _: attempts.append((job.key, job.attempt)), jobs=1)
    assert attempts == [(key, 2)]


def test_a_slow_job_keeps_its_lease(d):
    jobs, rivals = d.queue("jobs"), []
    jobs.put({"n": 1})
    assert jobs.work(lambda *_: rivals.append(jobs.work(count, idle=2.5)), jobs=1, lease=1.5) == 1
    assert rivals == [0]


def test_a_poison_job_is_set_aside(d, caplog):
    jobs = d.queue("jobs")
    poison = jobs.put({})
    d.transact(None, lambda tx: tx.effect("jobs", {"n": 1}))
    assert jobs.work(count, idle=0, attempts=1) == 1
    assert jobs.stuck() == [poison] and "KeyError" in caplog.text
    jobs.resolve(poison, "retry")
    assert jobs.work(lambda *_: None, jobs=1) == 1
    eventually(lambda: usage(d)["effects"] == 0)
