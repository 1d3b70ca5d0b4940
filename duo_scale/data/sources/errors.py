"""The limits, and the wording that all readers' errors share."""

from collections.abc import Sequence

from duo_scale.errors import UserError

MAX_CHARACTERS = 16 * 2**20
MAX_BLANK_LINES = 2_000_000  # In a row. A spreadsheet has half as many rows.
# Text shrinks some 3 to 10 times. Up to ALWAYS_UNPACKED bytes, any ratio will do.
MAX_RATIO = 200
ALWAYS_UNPACKED = 64 * 2**20
# A row of Parquet or Arrow counts as this much besides its values, since even an empty one takes time.
ROW_BYTES = 32


def option(name: str, example: str = "") -> str:
    """Names an option for a message, as both the command line and a recipe write it."""
    flag = f"--{name.replace('_', '-')} {example}".rstrip()
    return f"`{flag}` (recipe key `{name}`)"


def listing(names: Sequence[str], most: int = 12) -> str:
    """Lists some names for a message, briefly even when they are really a row of text."""
    shown = [repr(name if len(name) <= 50 else name[:47] + "...") for name in names[:most]]
    if len(names) > most:
        shown.append("...")
    return ", ".join(shown) or "nothing"


def refusal(name: str, number: int, cause: object, unit: str = "line") -> UserError:
    """Returns the error for a fault at a given line or row of a file."""
    return UserError(f"{name}, {unit} {number}: {cause}")


def damaged(name: str, cause: object) -> UserError:
    return UserError(f"{name} is damaged or truncated ({cause}). Copy or download it again.")


def most_unpacked(packed: int) -> int:
    """Returns the most bytes that `packed` bytes may unpack to."""
    return max(ALWAYS_UNPACKED, MAX_RATIO * packed)


def refuse_bomb(name: str, unpacked: int, packed: int) -> None:
    """Refuses a decompression bomb: a file that unpacks to far more than text would."""
    if unpacked > most_unpacked(packed):
        raise UserError(
            f"{name} unpacks to more than the limit of {MAX_RATIO} times its size ({packed:,} bytes give "
            f"{unpacked:,}), so it is mostly repetition. If that is meant, give the text uncompressed."
        )


def too_long(what: str, fix: str = "Split it into smaller documents.") -> str:
    return f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters (16 MiB). {fix}"
