"""Writes rules for the members of an object or a set, of which each comes at most once."""

from collections.abc import Sequence
from functools import reduce

from msgspec import Struct

from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.lark import Lark, repeated

# A rule's parameter has 64 bits with which to track members that come in any order.
MAX_MEMBERS = 63


class Member(Struct, frozen=True):
    rule: str
    required: bool = False
    ordered: bool = False  # Such members keep their order among themselves.


class ListRules:
    """Writes rules that run from after the opening bracket through the closing one.

    An `extra` is the rule of a member that the schema does not list. It may occur many times.
    """

    def __init__(self, lark: Lark, separator: str, closer: str) -> None:
        self._lark = lark
        self._separator = separator
        self._closer = closer

    def in_any_order(
        self,
        members: Sequence[Member],
        extra: str | None = None,
        least: int = 0,
        most: int | None = None,
    ) -> str:
        """Allows any order, with a parameter bit for each member seen. Extras are not counted."""
        members = sorted(members, key=lambda member: not (member.ordered or member.required))
        members = sorted(members, key=lambda member: not member.ordered)
        if not members:
            return self.in_order([], extra, 0, None)
        ordered = sum(member.ordered for member in members)
        one, after = self._lark.declare(), self._lark.declare()
        options = []
        reached: list[str] = []  # This holds once the required ordered members so far have come.
        for bit, member in enumerate(members):
            unseen = f"is_zeros([{bit}:{ordered if member.ordered else bit + 1}])"
            condition = _all([unseen, *reached] if member.ordered else [unseen])
            options.append(f"{member.rule} {after}::set_bit({bit}){condition}")
            if member.ordered and member.required:
                reached = [f"bit_set({bit})"]
        options += [f"{extra} {after}::_{_all(reached)}"] * bool(extra)
        self._lark.define(f"{one}::_", "\n | ".join(options))

        # After a separator some member has to be possible.
        room = [f"bit_count_lt(_, {most})"] * (most is not None and most < len(members))
        room += [f"not(is_ones([{max(ordered - 1, 0)}:{len(members)}]))"] * (not extra)
        needed = sum(member.required for member in members[ordered:])
        enough = [*reached, *[f"is_ones([{ordered}:{ordered + needed}])"] * bool(needed)]
        enough += [f"bit_count_ge(_, {least})"] * bool(least)
        body = f"{self._separator} {one}::_{_all(room)}\n | {self._closer}{_all(enough)}"
        self._lark.define(f"{after}::_", body)
        return f"{one}::0x0" if enough else f"({one}::0x0 | {self._closer})"

    def in_order(
        self, members: Sequence[Member], extra: str | None, least: int, most: int | None
    ) -> str:
        """Keeps the members in order, with extras last. The bounds count repeated extras too."""
        if most is not None and extra is None and most >= len(members):
            most = None
        if least <= sum(member.required for member in members):
            least = 0
        top = min(len(members), least if most is None else most)  # No higher count matters.
        # The rules are built from the last member to the first. For each number of members so far,
        # this holds the rule for one or more further members.
        further = [extra and self._extras(extra, least, most, count) for count in range(top + 1)]
        may_close = True
        for member in reversed(members):
            later, further = further, []
            for count, skipping in enumerate(later):
                taken = min(count + 1, top)
                following = later[taken] and f"{self._separator} {later[taken]}"
                after = self._either(
                    following, self._closer if may_close and taken >= least else None
                )
                taking = after and count != most and f"{member.rule} {after}"
                further.append(self._either(taking or None, None if member.required else skipping))
            may_close &= not member.required
        if rule := self._either(further[0], self._closer if may_close and not least else None):
            return rule
        raise SchemaError("no object has enough properties")

    def _extras(self, extra: str, least: int, most: int | None, count: int) -> str | None:
        """Returns the rule of one or more extras after `count` members, if there is room."""
        if most is not None and count >= most:
            return None
        spare = None if most is None else most - count - 1
        others = repeated(f"{self._separator} {extra}", max(least - count - 1, 0), spare)
        return f"{extra} {others} {self._closer}"

    def _either(self, *options: str | None) -> str | None:
        present = [option for option in options if option]
        return self._lark.either(present) if present else None


def _all(conditions: list[str]) -> str:
    return f" %if {reduce('and({}, {})'.format, conditions)}" if conditions else ""
