"""A begun import finds its staging table by a digest of the stored columns, so that must never change."""

import msgspec

from tokenbus.consumers.mongo.targets.state import Part

# As release 0.1.0 stores an import into a column of the user's, which the archives in tests/formats lack.
STORED = """
    {"id": "p", "layout": {"columns": [{"name": "at", "label": "at", "type": "timestamp", "kinds": ["date"],
    "limits": {"sql": "datetime", "type": "timestamp", "also": [], "low": null, "high": null, "tick": 1,
    "digits": null, "single": false, "double": false, "length": null, "octets": null, "padded": false,
    "trimmed": false, "pattern": null, "choices": null}, "was": null}], "declared": {}, "key_family": null},
    "planned": 0, "ranges": 1, "source": "s", "missing": false, "unique": true, "query": "q", "mark": null,
    "partial": false, "time_limit": null}
"""


def test_a_part_of_the_first_release_names_the_same_staging_table():
    assert msgspec.json.decode(STORED, type=Part).stage == "cd1c37698caa4daa"
