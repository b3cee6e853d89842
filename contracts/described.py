"""The docstring under a model's field becomes its description in the JSON Schema."""

import ast
import inspect
from itertools import pairwise
from typing import Any


def describe_fields(schema: dict[str, Any], model: type) -> None:
    """For `json_schema_extra`. Pydantic's own way reads the source at each start, which takes 50 ms."""
    definition: Any = ast.parse(inspect.getsource(model)).body[0]
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                schema["properties"][name]["description"] = inspect.cleandoc(text)
