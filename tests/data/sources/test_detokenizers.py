from typing import get_args

import pytest

from duo_scale.cli.score_commands import read_pairs
from duo_scale.config.source import Detokenizer
from duo_scale.data.detokenizers import RULES, detokenize
from duo_scale.errors import UserError

# The outputs are those of the paper's authors' functions.
VECTORS = [
    ("wikitext", " = = Early life = = \n", " == Early life ==\n"),
    (
        "wikitext",
        " It is 1 @,@ 200 @.@ 5 m ( well @-@ known ) , he said . \n",
        " It is 1,200.5 m (well-known), he said.\n",
    ),
    (
        "wikitext",
        " the players ' union and Bob 's dog 's bowl . \n",
        " the players'union and Bob's dog's bowl.\n",
    ),
    ("wikitext", " in the ' 90s , 30 ° C , N N x \n", " in the ' 90s, 30°C, 1 N x\n"),
    ("wikitext", "The end .", "The end ."),
    ("ptb", "the <unk> did n't pay $ N N N billion", "the ? didn't pay $1 1 1 billion"),
    ("ptb", "N shares rose N", "N shares rose N"),
    ("ptb", "the investors ' firm 's n\\/a # N x", "the investors' firm's n/a #1 x"),
    (
        "lm1b",
        "He didn 't pay $ 5 ( or £ 3 ) , see http : / / a.com / b .",
        "He didn't pay $5 (or £3), see http://a.com/b.",
    ),
    ("lm1b", '" Why ? " she said ( twice ) .', '"Why?" she said (twice) .'),
    ("lm1b", "one . two . three . four", "one . two. three . four"),
    ("lambada", "  “Hi,” it’s me. ", '\n"Hi," it’s me.'),
    (
        "scientific-papers",
        "as in @xcite , we ( i ) show it .\n the cost is $ 5 / day .",
        "as in @xcite, we (i) show it .\nthe cost is $5/day.",
    ),
]


@pytest.mark.parametrize(("name", "text", "expected"), VECTORS)
def test_matches_the_authors(name, text, expected):
    assert detokenize(name, text) == expected


def test_pairs_span_lines_and_a_final_newline_ends_a_row():
    assert detokenize("wikitext", "a [ b \n c ] { d } ( e") == "a [b\nc] {d} ( e"
    assert detokenize("lm1b", "is it so ?\n") == "is it so?\n"


def test_recipes_can_name_every_detokenizer():
    assert set(get_args(Detokenizer)) == set(RULES)
    with pytest.raises(UserError, match="wikitext"):
        detokenize("wiki", "")


def test_items_to_score_are_detokenized_too(tmp_path):
    file = tmp_path / "items.jsonl"
    file.write_text('{"text": "well @-@ known"}\n{"prompt": "1 @,@ 200", "response": "a @-@ b"}')
    assert read_pairs(str(file), detokenizer="wikitext") == [("", "well-known"), ("1,200", "a-b")]
