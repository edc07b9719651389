"""Translates a schema's `pattern` into a terminal for llguidance.

llguidance has no lookarounds, but it has intersection and complement, and a lookahead is one of
those applied to the rest of the string. Any other construct that is not regular is left out, so
that the terminal matches more strings than the pattern does, and never fewer.
"""

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.json_schema.characters import (
    ALL,
    NO_CHARACTER,
    USUALLY_ESCAPED,
    as_json_regex,
    as_regex,
)
from appliance.front.text.grammar.json_schema.pattern_syntax import (
    Anchor,
    Branches,
    Characters,
    Irregular,
    Lookaround,
    Node,
    Repeat,
    parse,
)
from appliance.front.text.grammar.json_schema.ranges import Ranges, one_of

MAX_TERMINAL_CHARACTERS = 1 << 19
EMPTY = '""'
NOTHING = f"/{NO_CHARACTER}/"
START = Anchor("^")
NO_TEXT = Branches([[]])

# These are two terminals for the text after a position. The first applies only if the position is
# the start of the string, and the second applies anywhere.
_Rest = tuple[str | None, str | None]


def any_text(
    *, in_json: bool, least: int = 0, most: int | None = None, escapable: Ranges = USUALLY_ESCAPED
) -> str:
    count = "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
    return f"/{as_json_regex(ALL, escapable)}{count}/" if in_json else f"/(?s:.{count})/"


class Pattern:
    """The regular part of a pattern. It `is_exact` if nothing had to be left out."""

    def __init__(self, source: str) -> None:
        tree = parse(source)
        whole = replace(tree, branches=[*map(_without_idle_anchors, tree.branches)])
        self._tree = _regular(whole)
        self.is_exact = self._tree == whole

    def terminal(self, *, in_json: bool) -> str:
        """Matches the strings in which the pattern is found, as they are or as JSON spells them."""
        anything = any_text(in_json=in_json)
        at_start, anywhere = _TerminalWriter(in_json).before([self._tree], (None, anything))
        return _either(at_start, anywhere and f"{anything} {anywhere}") or NOTHING


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Branches):
        yield from (each for nodes in node.branches for n in nodes for each in _descendants(n))
    elif isinstance(node, Repeat | Lookaround):
        yield from _descendants(node.body)


def _is_plain(node: Node) -> bool:
    return all(isinstance(each, Characters | Branches | Repeat) for each in _descendants(node))


def _without_idle_anchors(nodes: list[Node]) -> list[Node]:
    """Drops the `^` inside a lookaround that stands at the start anyway, as in `^(?!^0+$)`."""
    leading = [*takewhile(lambda node: node == START or isinstance(node, Lookaround), nodes)]
    if START not in leading:
        return nodes
    for index, node in enumerate(leading):
        if isinstance(node, Lookaround):
            branches = [each[each[:1] == [START] :] for each in node.body.branches]
            leading[index] = replace(node, body=Branches(branches))
    return leading + nodes[len(leading) :]


def _regular(node: Node, *, repeated: bool = False) -> Node:
    """Replaces what cannot be translated with something that matches wherever it does."""
    match node:
        case Branches(branches):
            kept = [[_regular(each, repeated=repeated) for each in nodes] for nodes in branches]
            return replace(node, branches=kept)
        case Repeat(body, _, most):
            return replace(node, body=_regular(body, repeated=repeated or most not in (0, 1)))
        case Irregular(takes_text=True):
            return Repeat(Characters(ALL), 0, None)
        case Lookaround("=", body) if not repeated:
            return replace(node, body=_regular(body))
        case Lookaround("!", body) if not repeated:
            return node if _regular(body) == body and START not in _descendants(body) else NO_TEXT
        case Anchor() if not repeated:
            return node
    return node if isinstance(node, Characters) else NO_TEXT


def _either(*options: str | None) -> str | None:
    present = [option for option in options if option is not None]
    if sum(map(len, present)) > MAX_TERMINAL_CHARACTERS:
        raise UnenforceableError("a pattern is too complex")
    return f"({' | '.join(present)})" if len(present) > 1 else next(iter(present), None)


def _both(ours: str | None, theirs: str | None) -> str | None:
    return ours and theirs and f"({ours} & {theirs})"


class _TerminalWriter:
    """Writes a pattern's terminal backwards, since a lookahead constrains what follows it."""

    def __init__(self, in_json: bool) -> None:
        self._spelt = as_json_regex if in_json else as_regex
        self._anything = any_text(in_json=in_json)

    def before(self, nodes: list[Node], rest: _Rest) -> _Rest:
        """Returns the terminals of `nodes` followed by `rest`."""
        end = len(nodes)
        while end:
            run = [*takewhile(_is_plain, (nodes[index] for index in reversed(range(end))))]
            end -= len(run) or 1
            if run:
                text = f"/(?:{self._regex(Branches([run[::-1]]))})/"
                rest = rest[0] and f"({text} & {EMPTY}) {rest[0]}", rest[1] and f"{text} {rest[1]}"
            else:
                rest = self._step(nodes[end], rest)
            _either(*rest)  # This refuses what has grown too long.
        return rest

    def _step(self, node: Node, rest: _Rest) -> _Rest:
        match node:
            case Branches(branches):
                rests = [self.before(nodes, rest) for nodes in branches]
                return _either(*(each[0] for each in rests)), _either(*(each[1] for each in rests))
            case Repeat(body, least, most):  # One that holds an assertion has at most one round.
                return self._step(Branches([[body]] * bool(most) + [[]] * (not least)), rest)
            case Anchor("^"):
                return _either(*rest), None
            case Lookaround("=", body):
                ahead = self.before([body], (None, self._anything))
                at_start = (rest[0] or ahead[0]) and _both(_either(*rest), _either(*ahead))
                return at_start, _both(rest[1], ahead[1])
            case Lookaround(_, body):
                condition = f"~({self.before([body], (None, self._anything))[1] or NOTHING})"
            case _ if rest == (None, self._anything):
                return None, EMPTY
            case _:
                condition = EMPTY
        return _both(rest[0], condition), _both(rest[1], condition)

    def _regex(self, node: Node) -> str:
        if isinstance(node, Branches):
            return one_of(["".join(map(self._regex, nodes)) for nodes in node.branches])
        if isinstance(node, Repeat):
            most = "" if node.most is None else node.most
            return f"(?:{self._regex(node.body)}){{{node.least},{most}}}"
        assert isinstance(node, Characters)
        return self._spelt(node.ranges)
