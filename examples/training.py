"""Trains on two ranks with a hot standby, twice: undisturbed, and with ranks and the daemon killed at random.
Both runs end with the same weights, bit for bit.

python examples/training.py [SEED]
"""

import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import smpdc
from smpdc.testing import Daemon

RANKS, STEPS, EVERY, BATCH = 2, 300, 10, 32


def build(rank: int) -> tuple[Any, Any, dict[str, int]]:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 1))
    torch.manual_seed(1 + rank)
    return model, torch.optim.AdamW(model.parameters(), lr=0.003), {"row": rank * BATCH}


def train(d: smpdc.Domain, rank: int) -> None:
    inputs = torch.randn(RANKS * BATCH * 47, 16, generator=torch.Generator().manual_seed(7))
    model, optimizer, cursor = build(rank)
    saved = d.checkpoints(keep=3, rank=rank, ranks=RANKS)
    try:
        for step in range(saved.restore(model, optimizer, cursor), STEPS):
            batch = inputs[cursor["row"] : cursor["row"] + BATCH]
            cursor["row"] = (cursor["row"] + RANKS * BATCH) % len(inputs)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            saved.save(step, every=EVERY)
    finally:
        saved.wait()
    dist.barrier()


def meet(d: smpdc.Domain, rank: int) -> str:
    """Agrees on the name of a new process group: rank 1 proposes one, and rank 0 takes it."""
    if rank == 1:
        group = uuid.uuid4().hex
        proposed = d.commit(put={"group": group})
        next(change for change in d.watch("group", after=proposed.index) if not change.exists)
        return group
    proposal = next(change for change in d.watch("group") if change.exists)
    try:
        d.commit(delete=["group"], expect={"group": proposal.version})
    except smpdc.Conflict:
        return meet(d, rank)
    return str(proposal.value)


def work(socket: str, meetings: str) -> None:
    """Stands by until a rank is free, and is then that rank."""
    d = smpdc.open("training", socket=socket, wait=30)
    for rank in itertools.cycle(range(RANKS)):
        with suppress(smpdc.Held, smpdc.StaleOwner), d.lead(f"rank-{rank}", ttl=3, timeout=0.02):
            d.commit(put={f"pid/{rank}": os.getpid()})
            while True:
                # torch raises this when the other rank dies. Both then go back to the latest checkpoint.
                with suppress(RuntimeError):
                    store = dist.FileStore(f"{meetings}/{meet(d, rank)}", RANKS)
                    dist.init_process_group("gloo", None, timedelta(seconds=5), RANKS, rank, store)
                    try:
                        return train(d, rank)
                    finally:
                        dist.destroy_process_group()


def run(chaos: random.Random | None) -> str:
    """Returns the digest of the final weights."""
    with Daemon() as daemon, tempfile.TemporaryDirectory() as meetings:
        d = smpdc.open("training", socket=daemon.socket)

        def hire() -> Any:
            fork = multiprocessing.get_context("fork")
            worker = fork.Process(target=work, args=(daemon.socket, meetings), daemon=True)
            worker.start()
            return worker

        workers, saved = [hire() for _ in range(RANKS + 1)], d.checkpoints()
        victims = ["rank 0", "rank 1", "the daemon"] * 2
        kills = dict(zip(chaos.sample(range(0, STEPS - 60, 2 * EVERY), 6), victims)) if chaos else {}
        while (done := 1 + max(saved.steps(), default=-1)) < STEPS:
            time.sleep(random.random() / 50)
            if failed := [worker for worker in workers if (worker.exitcode or 0) > 0]:
                sys.exit(f"worker {failed[0].pid} failed")
            workers = [worker if worker.exitcode in (None, 0) else hire() for worker in workers]
            if kills and done > min(kills):
                victim = kills.pop(min(kills))
                print(f"  {done} steps are saved: killing {victim}", flush=True)
                if victim == "the daemon":
                    daemon.restart()
                else:
                    pid = d.get(f"pid/{victim[-1]}")
                    for worker in (each for each in workers if each.pid == pid):
                        worker.kill()
        for worker in workers:
            worker.kill()
        return saved.blob("model").digest


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    build(0)  # Whatever torch loads on first use, every worker then has from the start.
    undisturbed = run(None)
    print(f"undisturbed: weights {undisturbed}", flush=True)
    disturbed = run(random.Random(sys.argv[1] if len(sys.argv) > 1 else None))
    print(f"disturbed:   weights {disturbed}")
    if disturbed != undisturbed:
        sys.exit("the weights differ")
    print("bit-identical")


if __name__ == "__main__":
    main()
