"""The shop's events and tables."""

from pydantic import BaseModel, PositiveInt
from sqlalchemy import Boolean, Column, Integer, MetaData, Table, Text


class NewOrder(BaseModel):
    customer: str
    cents: PositiveInt
    card: str


class Order(NewOrder):
    id: int


class Paid(BaseModel):
    order: int
    cents: int


tables = MetaData()
orders = Table(
    "orders",
    tables,
    Column("id", Integer, primary_key=True),
    Column("customer", Text, nullable=False),
    Column("cents", Integer, nullable=False),
    Column("is_paid", Boolean, nullable=False, default=False),
    Column("is_reminded", Boolean, nullable=False, default=False),
)
customer_totals = Table(
    "customer_totals",
    tables,
    Column("customer", Text, primary_key=True),
    Column("cents", Integer, nullable=False),
)
