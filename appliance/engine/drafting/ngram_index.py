"""Finds where one sequence's last tokens occurred before, and how likely they are to go on so."""

from typing import NamedTuple

DRAFT_LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15)  # There are few, since a runner may capture each shape.
# A longer match predicts better. This gives the class of a match by its length in tokens.
MATCH_CLASSES = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 4)
PRIOR_ACCURACIES = (0.25, 0.4, 0.55, 0.7, 0.88)  # by class
LONGEST_MATCH = len(MATCH_CLASSES) - 1
LEARNING_RATE = 0.08
RECENT_TOKENS = 32  # This is more than one step adds to a sequence.
INDEXED_A_STEP = 2048  # A long prompt is indexed over several steps, so that it delays none.


class NgramDraft(NamedTuple):
    tokens: list[int]
    probabilities: list[float]  # for each token, that it and all those before it are accepted


class NgramIndex:
    """The index predicts every next token, drafted or not, and so learns its own accuracy."""

    __slots__ = ("_accuracies", "_cursor", "_known", "_matched", "_next_positions")

    def __init__(self) -> None:
        # Maps a pair of tokens to the position that follows its latest occurrence.
        self._next_positions: dict[int, int] = {}
        self._known = 2  # how many tokens have been indexed
        self._cursor = 0  # the position of the token that it predicts next, or 0 if it has no match
        self._matched = 0  # how many tokens before the cursor equal the sequence's last ones
        self._accuracies = list(PRIOR_ACCURACIES)

    @property
    def has_match(self) -> bool:
        return bool(self._cursor)

    def draft(self, tokens: list[int], in_flight: int, threshold: float) -> NgramDraft | None:
        """Drafts for as long as the probability of acceptance is above `threshold`.

        The step in flight adds `in_flight` tokens that are not in `tokens` yet. The match is taken
        to predict those too, and the draft is what follows them.
        """
        if not self._catch_up(tokens) or not self._cursor:
            return None
        probability, probabilities = 1.0, []
        for matched in range(self._matched, self._matched + DRAFT_LENGTHS[-1] + in_flight):
            probability *= self._accuracies[MATCH_CLASSES[min(matched, LONGEST_MATCH)]]
            if probability <= threshold:
                break
            probabilities.append(probability)
        count = len(probabilities)
        if count <= in_flight:
            return None
        proposed = tokens[self._cursor : self._cursor + count]
        proposed *= -(-count // len(proposed))  # A match near the end means that the text loops.
        return NgramDraft(proposed[in_flight:count], probabilities[in_flight:])

    def _catch_up(self, tokens: list[int]) -> bool:
        """Indexes the new tokens and moves the cursor. Returns whether it has reached the end."""
        next_positions, known = self._next_positions, self._known
        if len(tokens) - known > RECENT_TOKENS:
            end = min(len(tokens) - 1, known + INDEXED_A_STEP)
            next_positions.update(
                {tokens[i - 2] << 32 | tokens[i - 1]: i for i in range(known, end)}
            )
            self._known = known = end
            self._cursor = 0
            if len(tokens) - known > RECENT_TOKENS:
                return False
        cursor, matched = self._cursor, self._matched
        for position in range(known, len(tokens)):
            previous, token = tokens[position - 1], tokens[position]
            next_positions[tokens[position - 2] << 32 | previous] = position
            if cursor:
                right = tokens[cursor] == token
                match_class = MATCH_CLASSES[min(matched, LONGEST_MATCH)]
                self._accuracies[match_class] += (
                    right - self._accuracies[match_class]
                ) * LEARNING_RATE
                if right:
                    cursor, matched = cursor + 1, matched + 1
                    continue
            cursor, matched = next_positions.get(previous << 32 | token, 0), 2
            while (
                matched < min(cursor, LONGEST_MATCH)
                and tokens[cursor - matched - 1] == tokens[position - matched]
            ):
                matched += 1
        self._cursor, self._matched, self._known = cursor, matched, max(known, len(tokens))
        return True
