def regions(job):
    job.vars.setdefault("region", "north;east;south;west")


def report(job):
    print(job.vars["MSG_CALL_summary"])
    query = "SELECT region, count(*), sum(cents) FROM orders GROUP BY region ORDER BY region"
    for region, count, cents in job.db.exec_driver_sql(query):
        print(f"{region}: {count:,} orders worth {cents / 100:,.2f} EUR")
