"""The task that every framework is given. It is small enough for the smallest model."""

from typing import Literal

import pydantic

QUESTION = "How many bolts are in stock?"
FOLLOW_UP = "Is that enough?"
Part = Literal["bolt", "nut"]


class Shelf(pydantic.BaseModel):
    """What is on a shelf."""

    part: Part
    count: int = pydantic.Field(ge=0, le=99)


def stock_tool(asked):
    def stock(part: Part) -> str:
        """Counts a part."""
        asked.append(part)
        return "There are 41."

    return stock
