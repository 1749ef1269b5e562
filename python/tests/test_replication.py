import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from conftest import eventually

import smpdc
from smpdc.testing import Daemon


@pytest.fixture
def etcd(tmp_path):
    """The client URL of one member."""
    if shutil.which("etcd") is None:
        pytest.skip("it needs etcd on PATH, as under `make test`")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        client, peer = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (one, two))
    flags = [f"--data-dir={tmp_path / 'etcd'}", f"--initial-cluster=default={peer}"]
    flags += [f"--{flag}-client-urls={client}" for flag in ("listen", "advertise")]
    flags += [f"--{flag}-peer-urls={peer}" for flag in ("listen", "initial-advertise")]
    log = tmp_path / "log"
    with log.open("wb") as output, subprocess.Popen(["etcd", *flags], stderr=output) as process:
        try:
            eventually(lambda: "ready to serve client requests" in log.read_text())
            yield client
        finally:
            process.kill()


def host(name, etcd):
    return Daemon(config=f'[replication]\nhost = "{name}"\nendpoints = ["{etcd}"]\nlease_seconds = 600')


def test_a_standby_on_another_host_is_told_who_leads_and_takes_over(etcd):
    settings = {"durability": "replicated_durable"}
    with host("one", etcd) as one, smpdc.open("run", socket=one.socket, **settings) as first:
        first.commit("step-1", put={"step": 1})
        assert first.leader() == "one"
        with host("two", etcd) as two, ThreadPoolExecutor() as pool:
            standby = smpdc.open("run", socket=two.socket, patience=0.2, **settings)
            eventually(lambda: standby.leader() == "one")
            with pytest.raises(smpdc.Unavailable, match="host one leads") as refusal:
                standby.commit("step-2", put={"step": 2})
            assert refusal.value.leader == "one"
            with pytest.raises(smpdc.Unavailable, match="host one leads"), standby.lead("trainer", timeout=0):
                pass
            standby.close()

            def train():
                with smpdc.open("run", socket=two.socket, create=False) as d, d.lead("trainer", timeout=30):
                    return d.get("step"), d.leader()

            resumed = pool.submit(train)
            with suppress(TimeoutError):
                assert not resumed.result(timeout=0.3)
            one.stop()
            assert resumed.result() == (1, "two")
