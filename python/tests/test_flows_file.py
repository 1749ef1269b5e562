import pytest
from supervising import Site

GOOD = '''[flows.a]
command = ["sh", "-c", """
echo one
echo two"""]
hang_after = "10m"
'''


@pytest.fixture
def site(daemon, tmp_path):
    with Site(daemon, tmp_path) as site:
        yield site


def test_it_reads_the_same_however_it_was_saved(site):
    for text in (GOOD, "\ufeff" + GOOD.replace("\n", "\r\n"), GOOD.replace(" = ", "\t=").rstrip()):
        (site.folder / "flows.toml").write_bytes(text.encode())
        assert site.run("up", text=False).stdout == b"a | one\na | two\n"


def test_a_fault_is_named_with_its_line_before_anything_starts(site):
    for line, cause in {
        "core = 2": 'no key "core"',
        "cores = 0": "`cores` cannot be",
        "cores = 1.5": "whole number",
        'exclusive = "yes"': "true or false",
        'restart = "sometimes"': "on-failure, always, never",
        "restart = true": "on-failure, always, never",
        'cards = "missing"': "no cards",
        "hang_after = 600": "unit",
        "standby = -1": "`standby` cannot be",
        'after = ["c"]': "no flow of this file",
        'after = ["b"]': "circle",
        'near = "no good"': "`near` cannot be",
        'directory = "nowhere"': "no directory",
        'env = { SMPDC_SOCKET = "x" }': "cannot set",
        'env = { "A=B" = "x" }': "no variable",
        "restart = \u201cnever\u201d": "curly quote",
        'command = "python b.py"': "is a list",
        'command = ["no-such-program"]': "no program",
        '[flows."c d"]': "name must be",
        "[flows.c]": "no `command`",
        "[flow.c]": "flows",
        "[flows.a]": "duplicate",
    }.items():
        command = "" if line.startswith("command") else 'command = ["true"]'
        site.write("flows.toml", f'[flows.a]\ncommand = ["touch", "started"]\n[flows.b]\n{command}\n{line}\n')
        ended = site.run("up")
        assert ended.returncode == 1 and "line 5: " in ended.stderr and cause in ended.stderr, ended.stderr
    assert not (site.folder / "started").exists()
