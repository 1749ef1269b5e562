import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


def test_training():
    pytest.importorskip("torch")
    output = output_of("training.py", "1")
    assert "killing the daemon" in output and "killing rank" in output and "bit-identical" in output


def test_agent():
    output = output_of("agent.py")
    assert output.count("searching") == 5 and "killed" in output and "charged once: 645" in output


def test_pipeline():
    assert "counted once" in output_of("pipeline.py")


def test_cooperate():
    output = output_of("cooperate.py")
    assert "the winner is mirror" in output and "the sum is 1.6449" in output
