"""Follows the README and the tutorial as a reader would, and checks the manual's links.

A block whose first line is `# NAME` is saved as that file. In a `console` block each `$` line is run, and must print the
lines below it, where `…` stands for any text. An `sh` block sets up or installs, which CI or `make test-install` does.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")


# What runs each command of an `sh` block: CI, or `make test-install`.
SET_UP = {
    "make test": (".ci/run", [r"^make test\b"]),
    "make demo": ("Makefile", [r"^test-install:.* demo\b"]),
    "pip install smpdc-*.whl": ("tests/install/run", [r"pip install .*/smpdc-\*\.whl"]),
}
# Files that no `python NAME` in a console block runs. The training script has a test of its own.
RUN_BY = {"flows.toml": "smpdc up", "train.py": ""}


def blocks(page):
    return BLOCK.findall((ROOT / page).read_text())


def files(page):
    return {named[1]: text for _, text in blocks(page) if (named := FILE_NAME.match(text))}


def in_order(text):
    """The command's own messages go last, since they race with the output of its flows."""
    return "".join(sorted(text.splitlines(keepends=True), key=lambda line: line.startswith("smpdc: ")))


class Terminal:
    """An empty folder, in which `python` and `smpdc` are those under test."""

    def __init__(self, folder):
        self.folder = folder
        programs = [Path(sys.executable).parent, Path(os.environ.get("SMPDC_BIN", ".")).resolve().parent]
        path = os.pathsep.join([*map(str, reversed(programs)), os.environ["PATH"]])
        self.variables = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
        for name in ("SMPDC_SOCKET", "SMPDC_DATA"):
            self.variables.pop(name, None)

    def save(self, name, text):
        (self.folder / name).write_text(text)

    def start(self, command, **options):
        return subprocess.Popen(["bash", "-c", command], cwd=self.folder, env=self.variables, **options)

    def run(self, command, kill_when=None):
        """What a terminal shows, which includes the shell's word for SIGKILL."""
        screen = self.folder / "screen"
        with screen.open("w") as output, self.start(command, stdout=output, stderr=output) as process:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline and not (kill_when and kill_when()):
                time.sleep(0.02)
            process.kill()
        assert time.monotonic() < deadline and process.returncode in (0, -signal.SIGKILL), screen.read_text()
        return screen.read_text() + "Killed\n" * (process.returncode != 0)

    def follow(self, page, kill_when=None):
        for language, text in blocks(page):
            if named := FILE_NAME.match(text):
                self.save(named[1], text)
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                    printed = self.run(command, kill_when if shown.endswith("Killed\n") else None)
                    pattern = ".*".join(map(re.escape, in_order(shown).split("…")))
                    assert re.fullmatch(pattern, in_order(printed)), f"$ {command}\n{printed}"


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path)


def test_the_readme_prints_what_it_shows(terminal):
    def is_waiting():
        listing = terminal.start("smpdc runs list agents --data ./state", stdout=subprocess.PIPE)
        return b"waiting" in listing.communicate()[0]

    terminal.follow("README.md", kill_when=is_waiting)


@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_the_readmes_training_survives_a_kill_with_the_same_losses(terminal):
    terminal.save("train.py", files("README.md")["train.py"])
    # The small pipe holds the script up, so that it is still training when it is killed.
    with terminal.start("python train.py", stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as process:
        before = [process.stdout.readline().decode() for _ in range(350)]
        process.kill()
    after = terminal.run("python train.py").splitlines(keepends=True)
    resumed_at = int(after[0].split()[1])
    assert resumed_at in (200, 300, 400, 500)

    terminal.folder /= "unbroken"
    terminal.folder.mkdir()
    unbroken = terminal.run("python ../train.py").splitlines(keepends=True)
    assert len(unbroken) == 1000 and before == unbroken[:350] and after == unbroken[resumed_at:]


@pytest.mark.skipif(not find_spec("torchdata"), reason="torchdata is not installed")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_guides_training_resumes_with_the_same_losses(terminal, ranks):
    terminal.save("ranks.py", files("docs/checkpoints.md")["ranks.py"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr=127.0.0.1 --master-port={free.getsockname()[1]}"
    torchrun = f"-m torch.distributed.run {address} --nproc-per-node={ranks}" * (ranks > 1)

    def losses():
        output = terminal.run(f"GLOO_SOCKET_IFNAME=lo python {torchrun} ranks.py")
        found = re.findall(r"rank (.) step (\d+) loss ([\d.]+)", output)
        return {(int(step), rank, loss) for rank, step, loss in found}

    unbroken = losses()
    assert len(unbroken) == 48 * ranks
    # Back to the middle of an epoch, and for two ranks to the end of one.
    terminal.run("smpdc checkpoints delete run42 35 47 --data ./state")
    assert losses() == {each for each in unbroken if each[0] > 23}


def test_the_tutorial_prints_what_it_shows(terminal):
    terminal.follow("docs/tutorial.md")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_no_block_goes_unrun(page):
    assert (ROOT / page).read_text().count("```") == 2 * len(blocks(page))
    consoles = "".join(text for language, text in blocks(page) if language == "console")
    for language, text in blocks(page):
        if named := FILE_NAME.match(text):
            assert RUN_BY.get(named[1], f"python {named[1]}\n") in consoles, named[1]
        elif language == "sh":
            for command in re.findall(r"^(.*?)(?: +#.*)?\n", text, re.MULTILINE):
                file, patterns = SET_UP[command]
                script = (ROOT / file).read_text()
                assert all(re.search(each, script, re.MULTILINE) for each in patterns), command
        else:
            assert language == "console" and text.startswith("$ "), text


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = [
        page
        for pattern in ("*.md", "docs/*.md", "tests/**/*.md", "examples/**/*.md")
        for page in ROOT.glob(pattern)
    ]
    linked, broken = set(), []
    for page in pages:
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)
    assert linked >= set(ROOT.glob("docs/*.md"))


def test_every_page_that_the_source_names_exists():
    patterns = (
        "src/**/*.rs",
        "tests/**/*.rs",
        "fuzz/src/**/*.rs",
        "python/smpdc/**/*.py",
        "systemd/*",
        "examples/*.*",
    )
    sources = [source.read_text() for pattern in patterns for source in ROOT.glob(pattern)]
    named = {name for text in sources for name in re.findall(r"\b([a-z]+\.md)\b", text)}
    assert named and named <= {page.name for page in ROOT.glob("docs/*.md")}
