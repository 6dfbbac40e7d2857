"""Synthetic sentences for the examples, so that they run with no data of yours."""

import random

WHO = ["the baker", "a nurse", "my neighbour", "the old pilot", "a young farmer", "the teacher"]
DOES = ["sells", "paints", "repairs", "carries", "hides", "buys"]
WHAT = ["a red bicycle", "the boat", "some bread", "an old clock", "the blue door", "a basket"]
WHEN = ["", " today", " every morning", " before the rain starts", " when the long summer holidays are over"]


def pairs(count):
    """Return questions, each with the sentence that answers it."""
    drawn = random.Random(0)
    parts = [[drawn.choice(words) for words in (WHO, DOES, WHAT, WHEN)] for _ in range(count)]
    return [(f"who {does} {what}{when} ?", f"{who} {does} {what}{when} .") for who, does, what, when in parts]


def sentences(count):
    return [answer for _, answer in pairs(count)]
