"""The program that the cards describe: `embed.py CARDS replay`, or `embed.py CARDS serve` under `smpdc run`."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Padding, Tokenizer, Truncation

import smpdc

SETTINGS = json.loads(os.environ["SMPDC_SETTINGS"])
FINGERPRINT = os.environ["SMPDC_FINGERPRINT"]
# What the offline index was built with.
OFFLINE_TOKENS = 256

QUERIES = ["reset my password", "where is my parcel", "cancel the order", "the invoice is wrong"]
DETAIL = ", since I moved house last month and the courier keeps leaving notes at my old address instead"
# Unlike the baseline, live traffic has long questions too.
TRAFFIC = [query + (DETAIL if n >= 4 else "") for n in range(10) for query in QUERIES]


class Embedder:
    def __init__(self, cards: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = SETTINGS["num_threads"]
        self.model = onnxruntime.InferenceSession(cards / "model.onnx", options, ["CPUExecutionProvider"])
        tokenizer, self.tokenizers = Tokenizer.from_file(str(cards / "tokenizer.json")), {}
        for max_tokens in (SETTINGS["preproc.max_tokens"], OFFLINE_TOKENS):
            tokenizer.truncation, tokenizer.padding = Truncation(max_tokens), Padding()
            self.tokenizers[max_tokens] = tokenizer.compile()
        for _ in range(SETTINGS["warmup"]):
            self.embed(["warm up"])

    def embed(self, texts: list[str], max_tokens: int = SETTINGS["preproc.max_tokens"]) -> Any:
        encoded = self.tokenizers[max_tokens].encode_batch(texts)
        ids, mask = np.array([it.ids for it in encoded]), np.array([it.attention_mask for it in encoded])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        pooled = (self.model.run(None, feed)[0] * mask[..., None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def replay(embedder: Embedder) -> None:
    for line in sys.stdin:
        started = time.perf_counter()
        output = embedder.embed([json.loads(line)])[0].tolist()
        print(json.dumps({"output": output, "latency_ms": (time.perf_counter() - started) * 1000}))


def serve(embedder: Embedder) -> None:
    size = SETTINGS["batch_size"]
    with smpdc.open("search") as domain:
        for first in range(0, len(TRAFFIC), size):
            batch, started = TRAFFIC[first : first + size], time.perf_counter()
            online = embedder.embed(batch)
            latencies = [time.perf_counter() - started] * len(batch)
            # A real service would check only a sample against the offline path.
            offline = embedder.embed(batch, OFFLINE_TOKENS)
            delta = np.linalg.norm(offline - online) / np.linalg.norm(offline)
            release = domain.report("embedder", len(batch), latencies=latencies, delta_offon=delta)
            if FINGERPRINT not in (release.canary, release.stable):
                print(f"withdrawn after {first + len(batch)} requests")
                return
            key = smpdc.CommitKey(f"batch-{first}", schema=FINGERPRINT)
            domain.commit(key, put={f"vectors/{first}": online.tobytes()})
    print(f"served {len(TRAFFIC)} requests")


if __name__ == "__main__":
    {"replay": replay, "serve": serve}[sys.argv[2]](Embedder(Path(sys.argv[1])))
