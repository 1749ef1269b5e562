"""Boots a Debian guest with two NUMA nodes, SMT, cgroup v2 and systemd, and runs `inside.py` there.

    python3 tests/guest/boot.py PACKAGE.deb [TEST...]

It needs a Debian host with current apt lists, and neither root nor KVM. It installs nothing: the guest, and
QEMU if it is missing, are unpacked once under target/guest.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE.parent.parent / "target/guest"
GUEST_PACKAGES = """
    base-files base-passwd coreutils dash dbus diffutils dpkg findutils grep init-system-helpers libc-bin
    libhwloc15 libpam-systemd mount perl-base python3 sed systemd tar util-linux
"""
# Two sockets, each a node of three cores with two threads.
MACHINE = """
    -accel tcg -machine q35 -cpu max,vendor=GenuineIntel -smp 12,sockets=2,cores=3,threads=2 -m 1G
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,memdev=m0,cpus=0-5
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,memdev=m1,cpus=6-11
    -nodefaults -nic none -display none -serial stdio -no-reboot -device nvme,drive=disk,serial=1
"""
KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rw init=/lib/systemd/systemd systemd.unit=test.service systemd.show_status=0"
    " console=ttyS0 quiet panic=-1 no_timer_check mitigations=off"
)
PASSED, REBOOTING = "GUEST TESTS PASSED", "GUEST REBOOTS"
UNIT = """[Unit]
Wants=smpdc.socket systemd-logind.service dbus.socket systemd-user-sessions.service
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=exec
ExecStart=/usr/bin/python3 -u /test/inside.py {tests}
StandardOutput=file:/dev/console
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def needed_for(packages, *apt_options):
    plan = output("apt-get", "-s", "--no-install-recommends", *apt_options, "install", *packages)
    return re.findall(r"^Inst (\S+)", plan, re.MULTILINE)


def unpack(name, packages, prepare=lambda root, debs: None):
    """The folder that holds the files of `packages()`."""
    root = CACHE / name
    if root.exists():
        return root
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        fresh = Path(work, "root")
        for merged in ("bin", "sbin", "lib", "lib64"):
            (fresh / "usr" / merged).mkdir(parents=True)
            (fresh / merged).symlink_to(f"usr/{merged}")
        output("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *packages(), cwd=work)
        debs = sorted(Path(work).glob("*.deb"))
        for deb in debs:
            archive = subprocess.run(["dpkg-deb", "--fsys-tarfile", deb], check=True, stdout=subprocess.PIPE)
            extract = ["tar", "-x", "--keep-directory-symlink", "--exclude=*/modules/*", "-C", fresh]
            subprocess.run(extract, check=True, input=archive.stdout)
        prepare(fresh, debs)
        fresh.rename(root)
    return root


def guest_packages():
    kernel = re.search(r"Depends: (\S+)", output("apt-cache", "depends", "linux-image-cloud-amd64"))[1]
    return [kernel, *needed_for(GUEST_PACKAGES.split(), "-o", "Dir::State::status=/dev/null")]


def prepare_guest(root, debs):
    """What the packages' own scripts would have done, as far as the tests need it."""
    installed = [deb for deb in debs if not deb.name.startswith("linux-image")]
    status = "".join(output("dpkg-deb", "-f", deb) + "Status: install ok installed\n\n" for deb in installed)
    (root / "var/lib/dpkg/status").write_text(status)
    for folder in ("info", "updates"):
        (root / "var/lib/dpkg" / folder).mkdir(exist_ok=True)
    for deb in installed:
        (root / "var/lib/dpkg/info" / f"{deb.name.split('_')[0]}.list").touch()
    for table in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{table}.master", root / "etc" / table)
    for kind in ("account", "auth", "password", "session", "session-noninteractive"):
        (root / f"etc/pam.d/common-{kind}").write_text(f"{kind.split('-')[0]} required pam_permit.so\n")
    (root / "etc/machine-id").write_text("5" * 32 + "\n")
    for unused in ("doc", "locale", "man"):
        shutil.rmtree(root / "usr/share" / unused)


def qemu():
    if installed := shutil.which("qemu-system-x86_64"):
        return [installed]
    # Installing it could displace a newer qemu-utils.
    root = unpack("qemu", lambda: needed_for(["qemu-system-x86"]))
    libraries = root / "usr/lib/x86_64-linux-gnu"
    environment = ["env", f"LD_LIBRARY_PATH={libraries}", f"QEMU_MODULE_DIR={libraries}/qemu"]
    return [*environment, root / "usr/bin/qemu-system-x86_64", "-L", root / "usr/share/seabios"]


def make_disk(guest, work, package, tests):
    root = work / "root"
    output("cp", "-al", guest, root)
    (root / "test").mkdir()
    shutil.copy(HERE / "inside.py", root / "test")
    stand_in = HERE.parent / "cuda/stand_in.c"
    output("cc", "-shared", "-fPIC", "-pthread", "-DCOLD_BOOT", "-o", root / "test/libcuda.so.1", stand_in)
    shutil.copy(package, root / "test/smpdc.deb")
    (root / "etc/systemd/system/test.service").write_text(UNIT.format(tests=" ".join(tests)))
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    output(*as_root, "/sbin/mke2fs", "-q", "-t", "ext4", "-d", root, work / "disk", "1G")
    return work / "disk"


def machine(kernel, disk):
    drive = f"if=none,id=disk,format=raw,cache=unsafe,file={str(disk).replace(',', ',,')}"
    return [*MACHINE.split(), "-drive", drive, "-kernel", kernel, "-append", KERNEL_OPTIONS]


def boot(command):
    """Runs the machine until it stops, and returns what it has said of that."""
    verdict = None
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            verdict = line.strip() if line.strip() in (PASSED, REBOOTING) else verdict
    return verdict


def main(package, *tests):
    if platform.machine() != "x86_64":
        print("skipped: the guest is x86-64, and this machine's package is not")
        return 0
    CACHE.mkdir(parents=True, exist_ok=True)
    guest = unpack(
        f"debian-{hashlib.sha256(GUEST_PACKAGES.encode()).hexdigest()[:8]}", guest_packages, prepare_guest
    )
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        disk = make_disk(guest, Path(work), package, tests)
        command = [
            "timeout",
            "--foreground",
            "900",
            *qemu(),
            *machine(next(guest.glob("boot/vmlinuz-*")), disk),
        ]
        while (verdict := boot(command)) == REBOOTING:
            pass
    return 0 if verdict == PASSED else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
