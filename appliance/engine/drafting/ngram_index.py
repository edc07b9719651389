"""N-gram drafts (prompt lookup): what followed a sequence's last tokens earlier in it."""

from bisect import bisect_right

DRAFT_LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15)  # few, since a runner may capture each shape of step
# By how many of the last tokens match, from none: the class, and each class's odds at the start.
MATCH_CLASSES = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 4)
FIRST_ODDS = (0.25, 0.4, 0.55, 0.7, 0.88)
LONGEST_MATCH = len(MATCH_CLASSES) - 1
LEARNING_RATE = 0.08
RECENT_TOKENS = 32  # more than a step yields
INDEXED_A_STEP = 2048  # so that a long prompt holds up no step


class NgramIndex:
    """Each proposal, drafted or not, is held against the token that came: so it learns its odds."""

    __slots__ = ("_cursor", "_followers", "_known", "_matched", "_odds")

    def __init__(self) -> None:
        self._followers: dict[int, int] = {}  # a pair of tokens: the position after its last use
        self._known = 2  # the tokens that it has seen
        self._cursor = 0  # the position of its proposal for the next one; 0 if it has none
        self._matched = 0  # how many tokens before the cursor equal the last ones
        self._odds = list(FIRST_ODDS)  # that a proposal is right, by class

    @property
    def has_match(self) -> bool:
        return bool(self._cursor)

    def draft(self, tokens: list[int], unknown: int, price: float) -> list[int]:
        """Drafts for as long as the odds of acceptance are above `price`.

        `unknown` tokens have been sampled after `tokens`, and the draft follows those.
        """
        if not self._catch_up(tokens) or not self._cursor:
            return []
        odds, count = 1.0, 0
        while count < DRAFT_LENGTHS[-1] + unknown:
            odds *= self._odds[MATCH_CLASSES[min(self._matched + count, LONGEST_MATCH)]]
            if odds <= price:
                break
            count += 1
        if count <= unknown:
            return []
        count = DRAFT_LENGTHS[bisect_right(DRAFT_LENGTHS, count - unknown) - 1] + unknown
        proposed = tokens[self._cursor : self._cursor + count]
        return (proposed * -(-count // len(proposed)))[
            unknown:count
        ]  # a match near the end is a loop

    def _catch_up(self, tokens: list[int]) -> bool:
        followers, known = self._followers, self._known
        if len(tokens) - known > RECENT_TOKENS:
            end = min(len(tokens) - 1, known + INDEXED_A_STEP)
            followers.update({tokens[i - 2] << 32 | tokens[i - 1]: i for i in range(known, end)})
            self._known = known = end
            self._cursor = 0
            if len(tokens) - known > RECENT_TOKENS:
                return False
        cursor, matched = self._cursor, self._matched
        for position in range(known, len(tokens)):
            previous, token = tokens[position - 1], tokens[position]
            followers[tokens[position - 2] << 32 | previous] = position
            if cursor:
                right = tokens[cursor] == token
                group = MATCH_CLASSES[min(matched, LONGEST_MATCH)]
                self._odds[group] += (right - self._odds[group]) * LEARNING_RATE
                if right:
                    cursor, matched = cursor + 1, matched + 1
                    continue
            cursor, matched = followers.get(previous << 32 | token, 0), 2
            while (
                matched < min(cursor, LONGEST_MATCH)
                and tokens[cursor - matched - 1] == tokens[position - matched]
            ):
                matched += 1
        self._cursor, self._matched, self._known = cursor, matched, max(known, len(tokens))
        return True
