from hypothesis import given
from hypothesis import strategies as st

from tests.support import VOCABULARY
from tfbert.text import Tokenizer, as_tensor

TOKENIZER = Tokenizer(VOCABULARY)
IN_BULK = TOKENIZER.in_bulk()
PARTS = (
    st.sampled_from(["ba", "BÉ", "x", " ", "  ", "\t", ".", "[MASK]", "[", "\u0301", "\u200b", "中"]) | st.characters()
)


@given(st.lists(st.lists(PARTS, max_size=20).map("".join), max_size=8))
def test_in_bulk_gives_the_same_ids(texts):
    assert IN_BULK(as_tensor(texts)).to_list() == TOKENIZER.ids(texts)
