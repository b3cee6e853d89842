"""Filters and pipelines, and variables that stay values."""

import re
from datetime import datetime

import bson
import pytest

from tests.mongo.world import numbered
from tokenbus.contracts.errors import DataError, UsageError

HOSTILE = ['x", "$ne": "y', '{"$gt": ""}', "$salary", ".*", "{v}", "a\\"]


@pytest.mark.parametrize(
    "query",
    [
        {"filter": '{"name": "{v}"}'},
        {"filter": '{"name": {v}}'},
        {"filter": '{"name": {"$in": ["{v}"]}}'},
        {"filter": '{"name": {"$regex": "^{v}$"}}'},
        {"filter": '{"name": {"$regularExpression": {"pattern": "^{v}$", "options": ""}}}'},
        {"filter": '{"$expr": {"$eq": ["$name", "{v}"]}}'},
        {"filter": '{"$expr": {"$regexMatch": {"input": "$name", "regex": "^{v}$"}}}'},
        {"pipeline": '[{"$match": {"name": "{v}"}}]'},
        {"pipeline": '[{"$set": {"same": {"$eq": ["$name", "{v}"]}}}, {"$match": {"same": true}}]'},
    ],
    ids=str,
)
def test_a_value_matches_only_that_very_text(lite, query):
    lite.fill(*({"name": name, "salary": name} for name in [*HOSTILE, "x", "other"]))
    for value in HOSTILE:
        lite.run({"v": value}, **query)
        assert lite.values("name") == [(value,)]


def test_variables_keep_their_type(lite):
    oid = bson.ObjectId()
    lite.fill(*numbered({"v": v} for v in (7, "7", "no. 7", "{v}", datetime(2024, 5, 1), oid, 2**60 + 1)))
    for text, variables, number in [
        ('"{v}"', {"v": 7}, 0),
        ('"{v}"', {"v": "7"}, 1),
        ("{v}", {"v": "7"}, 0),
        ('"no. {v}"', {"MSG_CALL_v": 7}, 2),
        ('"{{v}}"', {}, 3),
        ('{"$date": "{range.start}"}', {"MSG_CALL_range": {"start": "2024-05-01"}}, 4),
        ('{"$date": "{v}"}', {"v": "2024-05-01T02:00:00+02:00"}, 4),
        ('{"$oid": "{v}"}', {"v": str(oid)}, 5),
        ("{v}", {"v": str(2**60 + 1)}, 6),
    ]:
        lite.run(variables, filter=f'{{"v": {text}}}')
        assert lite.values("n") == [(number,)], text


def test_a_regex_does_not_swallow_the_conditions_beside_it(lite):
    lite.fill({"v": "xy"}, {"v": "xz"})
    lite.run(filter='{"v": {"$regex": "^x", "$ne": "xy"}}')
    assert lite.values("v") == [("xz",)]


def test_a_pipeline_takes_the_place_of_the_filter_with_a_warning(lite):
    lite.fill(*numbered([{}] * 3))
    summary = lite.run(filter='{"n": 0}', pipeline='[{"$match": {"n": 1}}]')
    assert lite.values("n") == [(1,)]
    assert "the filter is not used" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"filter": '{"a": {v},\n "b" 2}'}, "filter: it is not JSON at line 2, column 6"),
        ({"filter": "[]"}, "must be a JSON object"),
        ({"filter": '{"a": 1, "a": 2}'}, '"a" stands twice'),
        ({"filter": '{"{v}": 1}'}, "it can only be a value"),
        ({"filter": '{"$where": "this.a == {v}"}'}, "stands in JavaScript"),
        ({"filter": '{"$expr": "${v}"}'}, "stands for a field"),
        ({"filter": '{"a": {"$oid": "{v}"}}'}, "not valid Extended JSON"),
        ({"filter": '{"a": "{object}"}'}, "name a member, as in {object.start}"),
        ({"filter": '{"a": "{regoin}"}'}, 'the variable "regoin" is not set'),
        ({"filter": '{"a": {"$nope": 1}}'}, "unknown operator: $nope"),
        ({"filter": '{"$expr": {"$getField": "{v}"}}'}, "stands for a field"),
        ({"filter": '{"a": {"$in": [{"$regex": "x", "$options": 5}]}}'}, "$options take strings"),
        ({"pipeline": "{}"}, "must be a JSON array"),
        ({"pipeline": '[{"$unwind": "{v}"}]'}, "stands for a field"),
        ({"pipeline": '[{"$out": "copy"}]'}, "$out writes to MongoDB"),
        ({"pipeline": '[{"$facet": {"a": [{"$merge": "copy"}]}}]'}, "$merge writes to MongoDB"),
    ],
)
def test_a_wrong_query_is_refused_and_nothing_is_written(lite, query, message):
    lite.fill({"a": 1})
    with pytest.raises((UsageError, DataError), match=re.escape(message)):
        lite.run({"v": "a", "object": {"start": 1}}, **query)
    assert (lite.tables(), lite.mongo.list_collection_names()) == ([], ["things"])
