"""How a byte-level vocabulary spells bytes: the printable ones as themselves, and the others from U+0100 on."""

import itertools

_SPARE = map(chr, itertools.count(256))
BYTE_TOKENS = tuple(chr(byte) if chr(byte).isprintable() and byte != 32 else next(_SPARE) for byte in range(256))
SPACE_TOKEN = BYTE_TOKENS[32]
UTF8_TOKENS = BYTE_TOKENS[:0xC0] + BYTE_TOKENS[0xC2:0xF5]  # The other bytes are in no text.
_BYTES = {ord(token): byte for byte, token in enumerate(BYTE_TOKENS)}


def bytes_of(token: str) -> bytes:
    return token.translate(_BYTES).encode("latin-1", "replace")
