"""How much an input file may ask of this machine. All limits are far above real use, and the docs state them."""

from tfbert.errors import UserError

RECORD_CHARACTERS = 2**26  # A line of JSON, or a row of a table. A line of plain text is streamed, and has no limit.
JSON_CHARACTERS = 2**28  # A JSON file that is one value, and so is read whole.
VOCABULARY_CHARACTERS = 2**26
ADDED_TOKEN_CHARACTERS = 2**20
CONFIG_CHARACTERS = 2**20
PHASES = 100
NESTING = 100
SENTENCE_WORDS = 2**20
COLUMNS = 2**20  # Delimiters in a line, also those inside quotes.
SHEET_ROWS = 2**20  # Excel's own.
UNPACKED_BYTES = 2**26  # Up to this size, a compressed file may swell by any ratio.
UNPACKED_RATIO = 200  # Text packs about 3 to 20 times.


def check_unpacking(source: str, unpacked: int, packed: int) -> None:
    """Refuses a compression bomb, given how many bytes have come out of how many."""
    if unpacked > UNPACKED_BYTES and unpacked > UNPACKED_RATIO * packed:
        raise UserError(
            f"{source} unpacks to more than {UNPACKED_RATIO} times its size, which real data does not. "
            "If you trust it, give it as plain text."
        )
