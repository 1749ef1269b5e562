"""Takes all-MiniLM-L6-v2 from cards to stable, and then has a bad canary rolled back. `make example-cards` runs it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from smpdc.testing import Daemon

HERE = Path(__file__).absolute().parent
SMPDC = os.path.abspath(shutil.which(os.environ.get("SMPDC_BIN", "smpdc")) or "smpdc")
SENTENCES = ["The cat sleeps.", "Rain is due at noon.", "Prices rose again.", "Open the window, please."]


def smpdc(line: str, *, shown: bool = True) -> str:
    """Runs `smpdc LINE`, where `python` is this interpreter."""
    words = [sys.executable if word == "python" else word for word in shlex.split(line)]
    output = subprocess.run([SMPDC, *words], check=True, stdout=subprocess.PIPE, text=True).stdout
    if shown:
        print(f"$ smpdc {line}\n{output}", end="", flush=True)
    return output


def write_the_first_cards() -> None:
    cards = Path("v1")
    cards.mkdir()
    for name in ("pipeline.yaml", "params.yaml"):
        shutil.copy(HERE / name, cards)
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (cards / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    lock = smpdc("card env --python python --lib numpy --lib onnxruntime --lib tokenizers")
    (cards / "env.yaml").write_text(lock)
    Path("inputs.jsonl").write_text("".join(json.dumps({"input": text}) + "\n" for text in SENTENCES))
    smpdc("card validate --cards v1")
    recording = "--baseline inputs.jsonl --record v1/baseline.jsonl"
    smpdc(f"card replay --cards v1 {recording} python embed.py v1 replay")


def write_the_second_cards() -> None:
    shutil.copytree("v1", "v2", symlinks=True)
    parent, params = smpdc("card fingerprint --cards v1", shown=False).strip(), Path("v2/params.yaml")
    text = params.read_text().replace("max_tokens: 256", "max_tokens: 16").replace("1.0.0", "1.1.0")
    params.write_text(text.replace("parent_fingerprint: null", f"parent_fingerprint: {parent}"))
    smpdc("card diff v1 v2 --check")
    smpdc("card impact v1 v2")


def try_as_canary(cards: str) -> None:
    smpdc(f"card sign --cards {cards} --key key")
    smpdc(f"card replay --cards {cards} python embed.py {cards} replay")
    smpdc(f"card release canary search embedder --cards {cards} --create")
    smpdc(f"run --flow embedder --cards {cards} python embed.py {cards} serve")


def main() -> None:
    shutil.copy(HERE / "embed.py", ".")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", "key"], check=True)
    signers = Path("allowed_signers").absolute()
    signers.write_text("search-team " + Path("key.pub").read_text())
    with Daemon(binary=SMPDC, config=f"cards.allowed_signers = {json.dumps(str(signers))}") as daemon:
        os.environ["SMPDC_SOCKET"] = daemon.socket
        print("# The first cards go to stable.", flush=True)
        write_the_first_cards()
        try_as_canary("v1")
        smpdc("card release stable search embedder")
        smpdc("log search --after 2 --limit 2")
        smpdc("card archive archive-1 --cards v1 --key key")
        smpdc("card verify --cards archive-1 --allowed-signers allowed_signers")

        print("\n# The second cut texts at 16 tokens, which the baseline does not show.", flush=True)
        write_the_second_cards()
        try_as_canary("v2")
        smpdc("card release history search embedder")
        claim = '{"domain": "search", "target": "releases", "max": 10}'
        (announced,) = json.loads(smpdc(f"call effect.claim '{claim}'", shown=False))["effects"]
        event = json.loads(announced["payload"])
        assert event["stable"] == smpdc("card fingerprint --cards v1", shown=False).strip()
        print(f"\nOne effect announces the rollback of {event['version']}: {event['reason']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
