"""One rank of a training run. It has no code for failures: all ranks end together, and go on from a checkpoint."""

import os

import torch
import torch.distributed as dist
from torch import nn

import smpdc

STEPS, EVERY, BATCH = int(os.getenv("STEPS", "3000")), 10, 32


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    inputs = torch.randn(ranks * BATCH * 47, 16)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 1))
    optimizer, cursor = torch.optim.AdamW(model.parameters(), lr=0.003), {"row": rank * BATCH}
    torch.manual_seed(1 + rank)

    with smpdc.open("training", wait=30) as d, d.lead(f"rank-{rank}"):  # The standby waits here.
        saved = d.checkpoints(keep=3, rank=rank, ranks=ranks)
        for step in range(saved.restore(model, optimizer, cursor), STEPS):
            batch = inputs[cursor["row"] : cursor["row"] + BATCH]
            cursor["row"] = (cursor["row"] + ranks * BATCH) % len(inputs)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            saved.save(step, every=EVERY)
        saved.wait()
        dist.barrier()
        if rank == 0:
            print(f"weights {saved.blob('model').digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
