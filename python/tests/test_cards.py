import json
import math
import os
import subprocess
import sys

import pytest

import smpdc
from smpdc.testing import Daemon


def card(*arguments, cwd):
    command = [os.path.abspath(os.environ["SMPDC_BIN"]), "card", *arguments]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_a_process_runs_under_cards_and_reports_to_their_release(tmp_path):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    (tmp_path / "signers").write_text("ops " + (tmp_path / "key.pub").read_text())
    (tmp_path / "baseline.jsonl").write_text('{"input": [1], "output": [1]}')
    card("init", "--lib", "msgspec", "--python", sys.executable, cwd=tmp_path)
    fingerprint = card("fingerprint", cwd=tmp_path)
    config = f"cards.allowed_signers = {json.dumps(str(tmp_path / 'signers'))}"
    with Daemon(config=config) as daemon, smpdc.open("d", socket=daemon.socket) as d:
        with pytest.raises(smpdc.Invalid, match=r"no signature\.asc"):
            d.pin("f", cards=tmp_path)
        card("sign", "--key", "key", cwd=tmp_path)
        card("replay", "cat", cwd=tmp_path)
        card("release", "canary", "d", "r", "--socket", daemon.socket, cwd=tmp_path)
        flow = d.pin("f", cards=tmp_path)
        try:
            assert (flow.fingerprint, flow.settings["batch_size"]) == (fingerprint, 16)
            d.commit("k")
            assert d.call("commit.list", domain="d")["commits"][-1]["fingerprint"] == fingerprint
            assert d.report("r", 30_000, errors=1, latencies=[0.01] * 30_000).canary == fingerprint
            assert d.report("r", 1, delta_offon=math.nan) == smpdc.Release("r", None, None, None)
            assert d.release("r").canary is None
        finally:
            d.unpin("f")
