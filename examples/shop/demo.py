"""Place twenty orders over HTTP, and let a worker pay and total them. It needs fastapi, httpx and uvicorn."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from fastapi import FastAPI
from model import customer_totals, tables
from provider import Provider
from service import make_app
from sqlalchemy import create_engine

from tokenbus import Project

HERE = Path(__file__).parent


@contextmanager
def serving(app: FastAPI) -> Iterator[str]:
    """Serve an app on a free port of this machine, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def main() -> None:
    engine, provider = create_engine(f"sqlite:///{HERE}/shop.db"), Provider()
    tables.create_all(engine)
    with (
        Project(HERE) as project,
        serving(make_app(project, engine)) as shop,
        serving(provider.app) as payments,
    ):
        os.environ["PAYMENT_URL"] = payments
        project.check()  # which also makes the outbox table
        with httpx.Client(base_url=shop, trust_env=False) as client:
            for number in range(1, 21):
                card = "expired" if number == 7 else "valid"
                order = {"customer": f"customer-{number % 4}", "cents": 100 * number, "card": card}
                client.post("/orders", json=order).raise_for_status()
        status = project.work(drain=True)

    with engine.connect() as db:
        print("Totals:", dict(sorted(db.execute(customer_totals.select()).tuples())))
    print("Dead letters:", [failure.error for failure in status.failures])
    print("Reminders that wait for their hour:", status.delayed)
    print("The provider's answers:", dict(sorted(provider.answers.items())))


if __name__ == "__main__":
    main()
