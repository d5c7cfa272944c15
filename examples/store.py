"""A small shop's data, in SQLite. Each worker process starts with a fresh copy in memory."""

import re
import sqlite3
from dataclasses import dataclass

_SETUP = """
CREATE TABLE orders (id TEXT PRIMARY KEY, customer_id INT, item TEXT, total REAL, status TEXT, age_days INT);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id TEXT REFERENCES orders, amount REAL);
CREATE VIRTUAL TABLE articles USING fts5(title UNINDEXED, text UNINDEXED, keywords, tokenize = porter);

INSERT INTO orders VALUES
    ('A-100', 7, 'ceramic teapot', 39.00, 'delivered', 3),
    ('A-101', 7, 'espresso machine', 249.00, 'delivered', 9),
    ('A-102', 7, 'coffee grinder', 89.00, 'shipped', 1),
    ('A-103', 7, 'milk frother', 25.00, 'delivered', 64),
    ('B-200', 8, 'cast-iron pan', 55.00, 'delivered', 5);

INSERT INTO articles VALUES
    ('Returns', 'Delivered orders can be refunded for 30 days.', 'return refund policy broken damaged'),
    ('Shipping', 'Orders arrive in 2 to 4 working days. Shipping is free over $50.', 'shipping delivery arrive'),
    ('Warranty', 'Machines have a two-year warranty that covers parts and repairs.', 'warranty guarantee repair'),
    ('Payment', 'We take cards and bank transfers, and charge when the order ships.', 'pay payment card invoice');
"""


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    total: float
    status: str
    age_days: int


class Store:
    def __init__(self) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.executescript(_SETUP)

    def order(self, order_id: str, customer_id: int) -> Order | None:
        query = "SELECT id, item, total, status, age_days FROM orders WHERE id = ? AND customer_id = ?"
        row = self.db.execute(query, (order_id, customer_id)).fetchone()
        return Order(*row) if row else None

    def search(self, question: str) -> list[dict[str, str]]:
        any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)[:50]) or '""'
        query = "SELECT title, text FROM articles WHERE articles MATCH ? ORDER BY rank LIMIT 2"
        return [{"title": title, "text": text} for title, text in self.db.execute(query, (any_word,))]

    def pay_back(self, order_id: str, amount: float) -> str:
        with self.db:
            added = self.db.execute("INSERT INTO refunds (order_id, amount) VALUES (?, ?)", (order_id, amount))
        return f"R-{added.lastrowid}"

    def close(self) -> None:
        self.db.close()
