"""A peer: a change stream with updateLookup, COPY and a merge. Arguments: URI, target, a token, a count."""

import sys

import psycopg
import pymongo

COLUMNS = ["n", "customer", "email", "city", "status", "quantity", "price", "paid", "created", "note"]
BATCH = 20_000

uri, target, token, count = sys.argv[1:]
orders = pymongo.MongoClient(uri, tz_aware=True).get_default_database().orders
stream = orders.watch(full_document="updateLookup", resume_after={"_data": token}, batch_size=BATCH)
names = ", ".join(COLUMNS)
merge = f"""
    MERGE INTO orders t USING changed s ON t._id = s._id
    WHEN MATCHED THEN UPDATE SET {", ".join(f"{name} = s.{name}" for name in COLUMNS)}
    WHEN NOT MATCHED THEN INSERT (_id, {names}) VALUES (s._id, {", ".join(f"s.{name}" for name in COLUMNS)})
"""
with stream, psycopg.connect(target) as db:
    db.execute("CREATE TEMPORARY TABLE changed (LIKE orders) ON COMMIT DELETE ROWS")
    for left in range(int(count), 0, -BATCH):
        documents = (next(stream)["fullDocument"] for _ in range(min(left, BATCH)))
        latest = {document["_id"]: document for document in documents}
        with db.cursor().copy(f"COPY changed (_id, {names}) FROM STDIN") as copy:
            for key, document in latest.items():
                copy.write_row([str(key), *map(document.get, COLUMNS)])
        db.execute(merge)
        db.commit()
