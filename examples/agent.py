"""An agent books a trip, five steps ahead of a slow reviewer. The reviewer turns one choice down after the agent
has already decided to pay for it, and the payment server loses a reply. The card is charged once, correctly.

python examples/agent.py
"""

import asyncio
import json
import logging
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import smpdc
import smpdc.aio
from smpdc.testing import Daemon

# For each step, the options from the best down. A real agent would ask a model.
OPTIONS = [
    {"flight to Lisbon": 180},
    {"airport transfer": 25},
    {"hotel Palace": 900, "hotel Alfama": 240},
    {"tram pass": 20},
    {"fado evening": 45},
    {"flight home": 160},
]
PRICE_MAX = 300
charges: dict[str, int] = {}


class PaymentServer(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        key = self.headers["Idempotency-Key"]
        amount = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["amount"]
        if key not in charges:
            charges[key] = amount
            print(f"bank         charged {amount}, and lost its reply")
            return
        print("bank         has seen this key: no second charge")
        self.send_response_only(204)
        self.end_headers()


async def step(number: int, tx: smpdc.aio.Branch) -> dict[str, int]:
    await asyncio.sleep(0.02)
    trip: dict[str, int] = await tx.get("trip", {})
    if number == len(OPTIONS):
        tx.effect("payments", {"amount": sum(trip.values())})
        return {"pay": sum(trip.values())}
    vetoed = await tx.get(f"vetoed/{number}", [])
    choice, price = next(option for option in OPTIONS[number].items() if option[0] not in vetoed)
    tx.put("trip", {**trip, choice: price})
    return {choice: price}


def show(event: smpdc.Event[dict[str, int]]) -> None:
    match event:
        case smpdc.Tentative(provisional=choice):
            print(f"provisional  {event.step}: {choice}")
        case smpdc.Withdrawn():
            print(f"withdrawn    {event.step} and all after it")
        case smpdc.Committed(value=choice):
            print(f"COMMITTED    {event.step}: {choice}")


async def book(socket: str, bank: str) -> int:
    async with await smpdc.aio.open("trip", socket=socket) as d, d.lead("agent"):

        async def review(proposal: smpdc.Tentative[dict[str, int]]) -> bool:
            await asyncio.sleep(0.3)
            ((choice, price),) = proposal.provisional.items()
            if choice == "pay" or price <= PRICE_MAX:
                return True
            await d.commit(put={f"vetoed/{proposal.step}": [choice]})
            return False

        async def pay(job: smpdc.Job, tx: smpdc.aio.Branch) -> None:
            request = urllib.request.Request(
                bank, json.dumps(job.payload).encode(), {"Idempotency-Key": job.key}
            )
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            (await asyncio.to_thread(direct.open, request)).close()
            tx.put("paid", job.payload["amount"])

        cashier = asyncio.create_task(d.queue("payments").work(pay, jobs=1))
        await d.speculate("plan", step, steps=len(OPTIONS) + 1, depth=5, check=review, on=show)
        await cashier
        return sum((await d.get("trip")).values())


def main() -> None:
    logging.getLogger("smpdc").disabled = True  # The lost reply is meant, and needs no traceback.
    with Daemon() as daemon, HTTPServer(("127.0.0.1", 0), PaymentServer) as bank:
        threading.Thread(target=bank.serve_forever, daemon=True).start()
        total = asyncio.run(book(daemon.socket, f"http://127.0.0.1:{bank.server_port}/"))
    if list(charges.values()) != [total]:
        sys.exit(f"the trip costs {total}, but the charges are {charges}")
    print(f"charged once: {total}")


if __name__ == "__main__":
    main()
