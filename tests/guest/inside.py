"""Runs as root in the guest of `boot.py`: installs the package, and uses it as an administrator and users would.

The tests run in order on one machine. Each leaves the service running and no flow behind.
"""

import contextlib
import ctypes
import http.server
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

SOCKET = "/run/smpdc/smpdc.sock"
CONFIG = Path("/etc/smpdc/smpdc.toml")
DROP_INS = Path("/etc/systemd/system/smpdc.service.d")
CGROUPS = Path("/sys/fs/cgroup")
ALICE, BOB = 1001, 1002
PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 0x4206, 0x4207, 0x40000000
ALL_CPUS = set(range(12))
NODE_CPUS = [set(range(6)), set(range(6, 12))]
TOUCH_MEMORY = "import sys; memory = b'x' * (int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"
REGISTER_A_THREAD = """
import json, socket, sys, threading
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
params = {"flow": "thread", "tid": thread.native_id}
client.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "flow.register", "params": params}).encode() + b"\\n")
print(client.recv(4096).decode(), end="", flush=True)
sys.stdin.read()
"""
STORE_A_BUFFER = """
import json, mmap, os, socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
def call(method, **params):
    client.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\\n")
    return socket.recv_fds(client, 4096, 1)[:2]
call("domain.create", domain="blobs")
lease, (descriptor,) = call("buffer.lease", bytes=4 << 20)
os.sched_setaffinity(0, {(min(os.sched_getaffinity(0)) + 6) % 12})
memory = mmap.mmap(descriptor, 4 << 20)
memory[:] = b"x" * len(memory)
stored, _ = call("blob.store", domain="blobs", buffer=json.loads(lease)["result"]["buffer"])
print(json.loads(stored)["result"]["blob"], flush=True)
sys.stdin.read()
"""
TAKE_A_ROLE_AND_A_JOB = """
import json, os, signal, socket
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["SMPDC_SOCKET"])
stream = client.makefile("rw")
def call(method, **params):
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"domain": "kept", **params}}), file=stream, flush=True)
    return json.loads(stream.readline())["result"]
role = call("owner.acquire", role="main", ttl_ms=3600_000)
(job,) = call("effect.claim", target="jobs", lease_ms=3600_000, tied=True)["effects"]
print(f"generation {role['generation']} has attempt {job['attempt']}")
call("commit.propose", fence=role["fence"], op=str(role["generation"]), writes=[{"key": "starts", "add": 1}])
signal.pause()
"""
ODD_FLOWS_FILE = Path('/home/alice/50% "of" it\'s $HOME\\ \u00e9/flows.toml')
# The test that goes on after a reboot.
NEXT_TEST = Path("/test/next")


def sh(command):
    status, output = subprocess.getstatusoutput(command)
    assert status == 0, f"{command}: {output}"
    return output.strip()


def eventually(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "still not so"
        time.sleep(0.1)


def connect(uid=0):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(60)
    os.seteuid(uid)
    try:
        client.connect(SOCKET)
    finally:
        os.seteuid(0)
    return client


def call(method, by=0, **params):
    """The result, or the kind of the refusal."""
    with connect(by) as client, client.makefile("rw") as stream:
        print(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            file=stream,
            flush=True,
        )
        reply = json.loads(stream.readline())
    return reply["result"] if "result" in reply else reply["error"]["data"]["kind"]


def flows():
    """By their names without the user's."""
    return {flow["flow"].rpartition("/")[2]: flow for flow in call("flow.list")["flows"]}


def service(name):
    return sh(f"systemctl show --value -p {name} smpdc.service")


def restart():
    sh("systemctl daemon-reload && systemctl reset-failed && systemctl restart smpdc.service")


@contextlib.contextmanager
def configured(config, drop_in):
    """The service with that config, and with one of the package's drop-ins."""
    before = CONFIG.read_text()
    CONFIG.write_text(config)
    DROP_INS.mkdir(exist_ok=True)
    (DROP_INS / drop_in).symlink_to(f"/usr/share/smpdc/{drop_in}")
    restart()
    yield
    (DROP_INS / drop_in).unlink()
    CONFIG.write_text(before)
    restart()


def journal(match):
    return list(map(json.loads, sh(f"journalctl --sync; journalctl -u smpdc -o json {match}").splitlines()))


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip()


def partitions():
    return list(CGROUPS.glob("smpdc.*"))


def as_user(uid):
    return f"setpriv --reuid={uid} --regid={uid} --clear-groups".split()


@contextlib.contextmanager
def started(*command):
    """Yields a process and its first line. It ends when its input closes."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        assert line, f"{command} did not start"
        yield process, line


@contextlib.contextmanager
def job(uid, name, options="", within=(), program=("sh", "-c", "echo; cat; true")):
    with started(*within, *as_user(uid), "smpdc", "run", "--flow", name, *options.split(), "--", *program):
        yield flows()[name]


def test_the_package_installs_and_starts_the_service():
    sh("dpkg -i /test/smpdc.deb")
    assert sh("systemctl is-enabled smpdc.socket smpdc.service").split() == ["enabled"] * 2
    assert (service("ActiveState"), service("User")) == ("active", "smpdc")
    assert call("daemon.status", by=ALICE)["io"] == {"engine": "io_uring", "direct": True}
    assert sh("stat -c '%U %a' /var/lib/smpdc") == "smpdc 700"
    assert Path("/usr/share/man/man1/smpdc-run.1.gz").exists()
    assert "topology" in Path("/usr/share/bash-completion/completions/smpdc").read_text()
    sh("systemd-analyze verify --man=no --recursive-errors=no smpdc.service smpdc.socket smpdc-gpu.service")
    print(sh("systemd-analyze security --threshold=30 smpdc.service").splitlines()[-1])
    summary = {"packages": 2, "numa_nodes": 2, "l3_groups": 2, "cores": 6, "cpus": 12}
    assert call("topology.get")["summary"] == json.loads(sh("smpdc topology --json"))["summary"] == summary


def test_a_flows_cpus_and_memory_land_on_one_node():
    program = ("python3", "-c", TOUCH_MEMORY, "32")
    with (
        job(ALICE, "a", "--cores 2", program=program) as a,
        job(BOB, "b", "--cores 2 --bind-memory", program=program) as b,
    ):
        assert sorted(a["numa_nodes"] + b["numa_nodes"]) == [0, 1]
        for flow, policy in ((a, "prefer"), (b, "bind")):
            (node,) = flow["numa_nodes"]
            assert os.sched_getaffinity(flow["pid"]) == set(flow["cpus"]) < NODE_CPUS[node]
            assert len(flow["cpus"]) == 4
            maps = Path(f"/proc/{flow['pid']}/numa_maps").read_text()
            (large,) = re.findall(r".* anon=\d{4} .*", maps)
            assert f"{policy}:{node}" in large and re.findall(r" N(\d)=", large) == [str(node)], large
        (placed,) = journal("FLOW=a")
        assert placed["PRIORITY"] == "6" and placed["MESSAGE"].startswith("flow placed flow=a ")
    eventually(lambda: not flows())


def test_a_job_that_outgrows_its_node_goes_on():
    with job(ALICE, "a", program=("python3", "-c", TOUCH_MEMORY, "540")) as flow:
        (large,) = re.findall(r".* anon=\d{6} .*", Path(f"/proc/{flow['pid']}/numa_maps").read_text())
        assert re.findall(r" N(\d)=", large) == ["0", "1"], large


def test_a_flows_buffer_is_on_its_node_and_is_stored_from_within_the_sandbox():
    # Nothing binds the client's own memory, and it runs on the other node when it fills the buffer.
    program = ("python3", "-c", STORE_A_BUFFER, SOCKET)
    with job(ALICE, "a", "--no-bind-memory", program=program) as flow:
        (buffer,) = re.findall(r".*memfd.*", Path(f"/proc/{flow['pid']}/numa_maps").read_text())
        assert re.findall(r" N(\d)=", buffer) == [str(*flow["numa_nodes"])], buffer
    assert "capset" in service("SystemCallFilter").split()


def test_a_running_flow_moves():
    with job(ALICE, "a") as a, job(BOB, "b", "--cores 3") as b:
        assert call("flow.move", by=BOB, flow=f"{ALICE}/a") == "denied"
        moved = call("flow.move", by=ALICE, flow="a")
        assert (moved["numa_nodes"], moved["generation"]) == (a["numa_nodes"], a["generation"])
        assert os.sched_getaffinity(a["pid"]) == set(moved["cpus"]) != set(a["cpus"])
        moved = call("flow.move", flow=a["flow"], cpus=b["cpus"][:1])
        assert (moved["cpus"], moved["shared"]) == (b["cpus"][:2], True)


def test_flows_and_commits_outlive_a_stop_and_a_client_starts_the_service():
    assert call("domain.create", by=ALICE, domain="d")["created"]
    fence = call("owner.acquire", by=ALICE, domain="d", role="main")["fence"]
    commit = {"domain": "d", "fence": fence, "op": "one", "writes": [{"key": "step", "add": 1}]}
    assert call("commit.propose", by=ALICE, **commit)["status"] == "committed"
    with job(ALICE, "stays") as stays:
        with job(ALICE, "goes") as goes:
            sh("systemctl stop smpdc.service")
        assert (service("ActiveState"), service("Result")) == ("inactive", "success")
        assert flows() == {"stays": stays}
        assert service("ActiveState") == "active"
        sh("systemctl restart smpdc.service")
        assert flows() == {"stays": stays} and os.sched_getaffinity(stays["pid"]) == set(stays["cpus"])
    assert call("commit.propose", by=ALICE, **commit)["status"] == "already_decided"
    assert call("state.get", by=ALICE, domain="d", keys=["step"])["entries"][0]["value"] == 1
    assert call("state.get", by=BOB, domain=f"{ALICE}/d", keys=["step"]) == "denied"
    with job(ALICE, "goes") as again:
        assert again["generation"] == goes["generation"] + 1


def test_grants_stay_within_the_callers_cpuset():
    scope = ["systemd-run", "--quiet", "--scope", "-pAllowedCPUs=1-3", "-pAllowedMemoryNodes=1"]
    with job(ALICE, "boxed", "--cores 2", within=scope) as flow:
        assert (flow["cpus"], flow["numa_nodes"]) == ([1, 2, 3], [1])
        for where in ({"cores": 3}, {"cpus": [7]}):
            assert call("flow.move", flow=flow["flow"], **where) == "limit"


def test_a_cpu_that_goes_offline_blocks_nothing():
    switches = [Path(f"/sys/devices/system/cpu/cpu{cpu}/online") for cpu in (4, 5)]
    with job(ALICE, "stranded"):
        assert call("flow.move", by=ALICE, flow="stranded", cpus=[4])["cpus"] == [4, 5]
        for switch in switches:
            switch.write_text("0")
        try:
            sh("systemctl restart smpdc.service")
            assert not {4, 5} & set(call("flow.move", by=ALICE, flow="stranded", cores=5)["cpus"])
        finally:
            for switch in switches:
                switch.write_text("1")
    with job(ALICE, "everything", "--cores 6") as flow:
        assert set(flow["cpus"]) == ALL_CPUS


def test_a_caller_outside_the_daemons_pid_namespace_is_never_pinned():
    serve = "smpdc serve --data /tmp/boxed --socket /tmp/boxed.sock"
    script = f"{serve} 2>/dev/null & until [ -S /tmp/boxed.sock ]; do sleep 0.1; done; echo; cat"
    with started("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script):
        assert "pid namespace" in sh("! smpdc run --socket /tmp/boxed.sock --flow a true")
        sh("smpdc commit --socket /tmp/boxed.sock --create d one --put a b")


def test_a_thread_in_another_pid_namespace_is_pinned():
    command = ["unshare", "--pid", "--fork", *as_user(ALICE), "python3", "-c", REGISTER_A_THREAD, SOCKET]
    with started(*command) as (_, reply):
        flow = json.loads(reply)["result"]
        threads = sorted(map(int, os.listdir(f"/proc/{flow['pid']}/task")))
        assert flow["tid"] == 2
        assert [os.sched_getaffinity(tid) for tid in threads] == [ALL_CPUS, set(flow["cpus"])]


def test_the_metrics_drop_in_opens_the_port():
    with configured("metrics_port = 9464", "metrics.conf"):
        call("domain.create", by=BOB, domain="scraped")
        with urllib.request.urlopen("http://127.0.0.1:9464/metrics", timeout=30) as answer:
            assert f'smpdc_commits_total{{domain="{BOB}/scraped"}} 0' in answer.read().decode()


def test_the_delivery_drop_in_lets_the_daemon_look_a_receiver_up_and_post_to_it():
    bodies = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    Path("/etc/hosts").write_text("127.0.0.1 receiver.test\n")
    secret = "/etc/smpdc/mail.secret"
    sh(f"umask 077; echo whsec_$(head -c 32 /dev/urandom | base64) > {secret}; chown smpdc {secret}")
    config = f"""[targets.mail]
        url = "http://receiver.test:8080"
        secret_file = "{secret}"
        domains = [{{ name = "shop", creator = {ALICE} }}]"""
    with http.server.HTTPServer(("127.0.0.1", 8080), Receiver) as server, configured(config, "delivery.conf"):
        sh(" ".join(as_user(ALICE)) + " smpdc commit shop order --create --effect receipt mail paid")
        server.timeout = 30
        server.handle_request()
        assert bodies == [b"paid"]
        eventually(lambda: not call("effect.list", by=ALICE, domain="shop")["effects"])
    call("domain.delete", by=ALICE, domain="shop")
    assert {"created", "deleted"} <= {event["MESSAGE"].split()[0] for event in journal("DOMAIN=shop")}


def test_the_service_finds_a_gpu_that_nothing_has_used_since_the_boot():
    """The stand-in makes its device file at the first use by a process that may, as NVIDIA's driver does."""
    driver, device = Path("/usr/lib/libcuda.so.1"), Path("/dev/nvidia-uvm")
    lease = {"by": ALICE, "bytes": 4096, "gpu": "0000:3b:00.0", "memory": "device"}
    driver.symlink_to("/test/libcuda.so.1")
    assert call("buffer.lease", **lease) == "unavailable" and not device.exists()
    restart()
    assert "gpu" in call("buffer.lease", **lease)
    driver.unlink()
    device.unlink()


def test_a_bad_config_is_refused_on_reload_and_a_good_one_applies():
    pid = service("MainPID")
    CONFIG.write_text("[flows]\npartition_user = []\n")
    sh("! systemctl reload smpdc")
    CONFIG.write_text(f"[flows]\npartition_users = [{ALICE}]\n")
    sh("systemctl reload smpdc")
    eventually(lambda: f"partition_users = [{ALICE}]" in sh("smpdc config"))
    assert service("MainPID") == pid
    with job(ALICE, "a", "--exclusive") as flow:
        assert flow["enforcement"] == "affinity" and "cannot make partitions" in flow["note"]


def test_exclusivity_holds():
    CONFIG.write_text(f"[flows]\npartition_users = [{ALICE}]\n")
    DROP_INS.mkdir(exist_ok=True)
    (DROP_INS / "partitions.conf").symlink_to("/usr/share/smpdc/partitions.conf")
    restart()
    print(sh("systemd-analyze security --threshold=30 smpdc.service").splitlines()[-1])
    (shard,) = (shard["cpu"] for shard in call("daemon.status")["shards"])
    daemon_threads = Path(f"/proc/{service('MainPID')}/task")

    with job(BOB, "plain") as plain, job(ALICE, "walled", "--cores 2 --exclusive") as walled:

        def check(cpus):
            os.sched_setaffinity(0, ALL_CPUS)
            assert os.sched_getaffinity(0) == ALL_CPUS - set(cpus), "even root stays off them"
            assert os.sched_getaffinity(walled["pid"]) == set(cpus)
            assert os.sched_getaffinity(plain["pid"]) == set(plain["cpus"])

        assert walled["enforcement"] == "partition", walled
        assert cgroup_of(walled["pid"]).startswith("0::/smpdc.walled.")
        assert {shard} in [os.sched_getaffinity(int(thread.name)) for thread in daemon_threads.iterdir()]
        check(walled["cpus"])
        assert call("flow.move", flow=walled["flow"], cores=6) == "limit"
        check(walled["cpus"])
        sh("systemctl stop smpdc.service && systemctl daemon-reload")
        check(walled["cpus"])
        assert flows()["walled"] == walled
        moved = call("flow.move", by=ALICE, flow="walled", cores=1, cpus=[walled["cpus"][-1]])
        assert moved["enforcement"] == "partition"
        check(moved["cpus"])
        assert call("flow.release", by=ALICE, flow="walled") == {}
        assert cgroup_of(walled["pid"]) == cgroup_of(os.getpid()) and not partitions()
        assert os.sched_getaffinity(walled["pid"]) == os.sched_getaffinity(0) == ALL_CPUS

    with job(ALICE, "ends", "--exclusive"):
        assert partitions()
    eventually(lambda: not partitions())
    with job(ALICE, "ends-unseen", "--exclusive"):
        sh("systemctl stop smpdc.service")
    assert partitions() and not flows() and not partitions()


def test_a_standby_enters_the_partition_with_its_children():
    script = "(echo; exec sleep 1000) & smpdc get d >/dev/null; wait"
    command = [
        *as_user(ALICE),
        "smpdc",
        "run",
        "--flow=heir",
        "--exclusive",
        "--standby=1",
        "sh",
        "-c",
        script,
    ]
    call("domain.create", by=ALICE, domain="d")
    with started(*command) as (supervisor, _):
        supervisor.stdout.readline()
        first = flows()["heir"]
        os.kill(first["pid"], 9)
        eventually(lambda: flows().get("heir", first)["generation"] > first["generation"])
        heir = flows()["heir"]
        assert (heir["cpus"], heir["enforcement"]) == (first["cpus"], "partition")
        child = int(Path(f"/proc/{heir['pid']}/task/{heir['pid']}/children").read_text().split()[0])
        assert cgroup_of(child) == cgroup_of(heir["pid"]) and os.sched_getaffinity(child) == set(
            first["cpus"]
        )
        supervisor.terminate()
    eventually(lambda: not partitions())


def test_others_and_containers_stay_in_their_cgroups():
    contained = ["unshare", "--pid", "--fork"], ["unshare", "--cgroup"]
    for uid, within, why in [(BOB, [], "partition_users"), *((ALICE, it, "container") for it in contained)]:
        with job(uid, "a", "--exclusive", within) as flow:
            assert flow["enforcement"] == "affinity" and why in flow["note"], flow
            assert cgroup_of(flow["pid"]) == cgroup_of(os.getpid())
            with job(0, "rest", "--cores 5") as rest:
                assert not set(rest["cpus"]) & set(flow["cpus"])


def test_the_watchdog_replaces_a_daemon_with_a_hung_shard_and_only_that():
    DROP_INS.mkdir(exist_ok=True)
    (DROP_INS / "watchdog.conf").write_text("[Service]\nWatchdogSec=4\n")
    restart()
    pid = service("MainPID")
    time.sleep(6)
    assert service("MainPID") == pid
    threads = Path(f"/proc/{pid}/task").iterdir()
    (shard,) = (int(it.name) for it in threads if (it / "comm").read_text().startswith("shard"))
    # Stops that one thread, while all the others run on.
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        assert ctypes.CDLL(None).ptrace(request, shard, None, None) == 0
    while os.WIFSTOPPED(os.waitpid(shard, WAIT_FOR_THREADS)[1]):
        pass
    eventually(lambda: service("MainPID") not in (pid, "0"))
    assert "Watchdog timeout" in sh("journalctl --sync; journalctl -u smpdc")
    assert str(call("daemon.status")["pid"]) == service("MainPID")


def as_alice(*command):
    """As from a login."""
    variables = ["env", "HOME=/home/alice", f"XDG_RUNTIME_DIR=/run/user/{ALICE}"]
    return sh(shlex.join([*as_user(ALICE), *variables, *map(str, command)]))


def starts():
    return call("state.get", by=ALICE, domain="kept", keys=["starts"])["entries"][0]["value"]


def test_flows_are_set_to_run_at_boot():
    sh(f"echo 'u alice {ALICE} - /home/alice' | systemd-sysusers -")
    ODD_FLOWS_FILE.parent.mkdir(parents=True)
    ODD_FLOWS_FILE.write_text('[flows.kept]\ncommand = ["python3", "kept.py"]\n')
    ODD_FLOWS_FILE.with_name("kept.py").write_text(TAKE_A_ROLE_AND_A_JOB)
    sh("chown -R alice /home/alice && loginctl enable-linger alice && systemctl start user@1001")
    as_alice("smpdc", "commit", "kept", "job", "--create", "--effect", "job", "jobs", "x")
    as_alice("smpdc", "up", "--at-boot", ODD_FLOWS_FILE)
    eventually(lambda: starts() == 1, 120)
    NEXT_TEST.write_text("test_flows_come_back_after_a_crash_at_boot")
    os.sync()
    print("GUEST REBOOTS")
    sh("systemctl reboot --force --force")


def test_flows_come_back_after_a_crash_at_boot():
    eventually(lambda: os.path.exists(SOCKET) and starts() == 2, 180)
    (supervised,) = call("flow.list")["supervised"]
    assert "restarts" not in supervised["report"], "the role and the job were free at the first try"
    assert flows()["kept"]["generation"] == 2
    eventually(lambda: "kept | generation 2 has attempt 2" in sh("journalctl -b -t smpdc-up"))
    as_alice("smpdc", "up", "--remove", ODD_FLOWS_FILE)
    assert call("flow.list") == {"flows": []}
    assert not list(Path("/home/alice/.config").rglob("*.service"))


def test_doctor_finds_nothing_wrong():
    checks = {check["check"]: check["status"] for check in json.loads(sh("smpdc doctor --json"))["checks"]}
    assert [checks[name] for name in ("io_uring", "O_DIRECT", "cgroups", "daemon")] == ["ok"] * 4, checks


def test_a_purge_stops_the_service_and_keeps_the_store():
    sh("dpkg --purge smpdc")
    assert not Path(SOCKET).exists() and not CONFIG.exists() and any(Path("/var/lib/smpdc").iterdir())


def main(wanted):
    install, *rest = (name for name in globals() if name.startswith("test_"))
    names = [install, *(name for name in rest if not wanted or any(word in name for word in wanted))]
    for name in names[names.index(NEXT_TEST.read_text()) if NEXT_TEST.exists() else 0 :]:
        start = time.monotonic()
        try:
            globals()[name]()
        except Exception:
            print(sh("journalctl --no-pager -n 60"), f"FAILED {name}", sep="\n")
            raise
        print(f"ok {name} ({time.monotonic() - start:.0f} s)")
    print("GUEST TESTS PASSED")


if __name__ == "__main__":
    main(sys.argv[1:])
