"""The web service. It stores an order and its event in one transaction."""

from fastapi import FastAPI
from model import NewOrder, Order, orders
from sqlalchemy import Engine

from tokenbus import Project


def make_app(project: Project, engine: Engine) -> FastAPI:
    app = FastAPI()

    @app.post("/orders", status_code=201)
    def place_order(new: NewOrder) -> Order:
        with engine.begin() as db:
            row = {"customer": new.customer, "cents": new.cents}
            order_id = db.execute(orders.insert().returning(orders.c.id), row).scalar_one()
            order = Order(id=order_id, **new.model_dump())
            project.publish("orders", order, key=order.customer, type="order.created", db=db)
        return order

    return app
