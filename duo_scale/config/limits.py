"""The most that a command or a recipe may ask for. Beyond it, the work would run out of memory or time."""

from typing import Annotated

from pydantic import AfterValidator, PositiveInt, ValidationInfo

from duo_scale.config.base import is_stored

MOST_SAMPLES = 1_000_000
MOST_STEPS = 100_000
MOST_DRAWS = 100_000
MOST_SHOTS = 10_000
# Tokens to draw for one sample, after its prompt or in its gaps.
MOST_NEW_TOKENS = 1_000_000
# All the samples of one request are held in memory, and stored as one record.
MOST_SAMPLED_TOKENS = 100_000_000
# Tokenizing takes some 200 bytes for each character.
MOST_PROMPT_CHARACTERS = 1_000_000
MOST_CHARACTERS_OF_PROMPTS = 50_000_000


def at_most(limit: int) -> AfterValidator:
    """Returns a check of an upper limit. It spares stored records, which may be older than the limit."""

    def check(value: int, info: ValidationInfo) -> int:
        if value > limit and not is_stored(info):
            raise ValueError(f"{value:,} is over the limit of {limit:,}")
        return value

    return AfterValidator(check)


SampleCount = Annotated[PositiveInt, at_most(MOST_SAMPLES)]
SampleSteps = Annotated[PositiveInt, at_most(MOST_STEPS)]
NewTokens = Annotated[PositiveInt, at_most(MOST_NEW_TOKENS)]
Draws = Annotated[PositiveInt, at_most(MOST_DRAWS)]
