"""Restates `unevaluatedProperties` and `unevaluatedItems` as keywords that stand by themselves.

What counts as evaluated may depend on which branches a value satisfies. In that case the result
treats everything that any branch evaluates as evaluated, and so allows more than the keyword does.
"""

from collections.abc import Callable

from appliance.front.text.grammar.json_schema.keywords import ALWAYS, SchemaDocument, Subschema

# This maps each schema that may apply to a value to whether it always does.
_Applied = dict[Subschema, bool]


def other_properties(document: SchemaDocument, schema: Subschema) -> tuple[Subschema, bool]:
    """Returns a schema in place of its `unevaluatedProperties`, and whether that is exact."""
    applied = _in_place(document, schema)
    if (exact := _takes_all(applied, schema, _takes_any_key)) is not None:
        return ALWAYS, exact
    closing = Subschema(
        properties={key: True for each in applied for key in each.properties},
        pattern_properties={key: True for each in applied for key in each.pattern_properties},
        additional_properties=schema.unevaluated_properties,
    )
    sure = [each for each in applied if applied[each]]
    keys = {key for each in sure for key in each.properties}
    patterns = {pattern for each in sure for pattern in each.pattern_properties}
    return closing, (keys, patterns) == (set(closing.properties), set(closing.pattern_properties))


def other_items(document: SchemaDocument, schema: Subschema) -> tuple[Subschema, bool]:
    """Returns a schema in place of its `unevaluatedItems`, and whether that is exact."""
    applied = _in_place(document, schema)
    if (exact := _takes_all(applied, schema, _takes_any_item)) is not None:
        return ALWAYS, exact
    if any(each.contains is not None for each in applied):
        return ALWAYS, False
    length = max(len(each.prefix_items) for each in applied)
    exact = any(len(each.prefix_items) == length for each in applied if applied[each])
    return Subschema(prefix_items=[True] * length, items=schema.unevaluated_items), exact


def _takes_any_key(schema: Subschema, is_inner: bool) -> bool:
    has_own = is_inner and schema.unevaluated_properties is not None
    return has_own or schema.additional_properties is not None


def _takes_any_item(schema: Subschema, is_inner: bool) -> bool:
    return (is_inner and schema.unevaluated_items is not None) or schema.items is not None


def _takes_all(
    applied: _Applied, outer: Subschema, takes: Callable[[Subschema, bool], bool]
) -> bool | None:
    """Says whether everything is evaluated always (True), perhaps (False) or never (None)."""
    if any(each.dynamic_ref or each.recursive_ref for each in applied):
        return False
    takers = [always for each, always in applied.items() if takes(each, each is not outer)]
    return any(takers) if takers else None


def _in_place(document: SchemaDocument, outer: Subschema) -> _Applied:
    applied: _Applied = {}
    waiting: list[tuple[object, bool]] = [(outer, True)]
    while waiting:
        part, always = waiting.pop()
        schema = document.read(part)
        if applied.get(schema) in (True, always):
            continue
        applied[schema] = always
        if schema.ref is not None:
            # A schema outside the document may evaluate anything.
            unknown = Subschema(items=True, additional_properties=True)
            target = document.target(schema)
            waiting.append((target, always) if target else (unknown, False))
        branches = [*(schema.any_of or ()), *(schema.one_of or ())]
        branches += [document.needed(needs) for _, needs in schema.dependents()]
        if schema.condition is not None:
            branches += [schema.condition, schema.then, schema.otherwise]
        waiting += [(part, always) for part in schema.all_of]
        waiting += [(part, False) for part in branches]
    return applied
