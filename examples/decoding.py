"""Speculative decoding: distilgpt2 drafts tokens as a line of branches, and gpt2 checks them in one pass. Those
that it accepts commit and the rest are dropped, so the committed text is gpt2's own greedy output.

python examples/decoding.py [PROMPT]
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import smpdc
from smpdc.testing import Daemon

DRAFTER, TARGET = "distilbert/distilgpt2", "openai-community/gpt2"
NEW_TOKENS, DRAFT_TOKENS = 40, 4


def greedy(model: Any, tokens: list[int], last: int) -> list[int]:
    """The model's choice after each of the last positions."""
    return list(model(torch.tensor([tokens]), logits_to_keep=last).logits[0].argmax(-1).tolist())


def decode_round(d: smpdc.Domain, drafter: Any, target: Any, room: int) -> tuple[list[int], list[int]]:
    """Commits at least one token, and returns those committed and those dropped."""
    branches: list[smpdc.Branch] = []
    parents: list[str] = []
    text = start = d.get("tokens")
    for _ in range(min(DRAFT_TOKENS, room - 1)):
        branch = d.branch(*parents)
        text = branch.get("tokens")
        text += greedy(drafter, text, 1)
        branch.put("tokens", text)
        parents = [branch.prepare()]
        branches.append(branch)

    drafts, choices = text[len(start) :], greedy(target, text, len(branches) + 1)
    accepted = next((at for at, draft in enumerate(drafts) if draft != choices[at]), len(drafts))
    for at, branch in enumerate(branches[:accepted]):
        branch.commit(f"token-{len(start) + at}")
    if accepted < len(branches):
        branches[accepted].abort()  # The drafts that were built on it go with it.
    d.transact(
        f"token-{len(start) + accepted}", lambda tx: tx.put("tokens", [*tx.get("tokens"), choices[accepted]])
    )
    return choices[: accepted + 1], drafts[accepted:]


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    drafter, target = (AutoModelForCausalLM.from_pretrained(name).eval() for name in (DRAFTER, TARGET))
    prompt = tokenizer.encode(" ".join(sys.argv[1:]) or "The most important thing about a database is")
    with Daemon() as daemon, smpdc.open("decoding", socket=daemon.socket) as d:
        d.commit("prompt", put={"tokens": prompt})
        while room := len(prompt) + NEW_TOKENS - len(d.get("tokens")):
            kept, dropped = decode_round(d, drafter, target, room)
            print(f"committed {tokenizer.decode(kept)!r:45} dropped {tokenizer.decode(dropped)!r}")
        tokens = d.get("tokens")

    print(tokenizer.decode(tokens))
    alone = target.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    if tokens[: len(alone)] != alone:
        sys.exit(f"gpt2 alone says {tokenizer.decode(alone)!r}")
    print("equal to gpt2's own greedy output")


if __name__ == "__main__":
    main()
