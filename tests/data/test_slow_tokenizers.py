import random

import pytest
import transformers

from duo_scale.data.tokenizer import load_pretrained
from duo_scale.errors import UserError

ESM = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]


def test_esms_tokenizer_gives_the_ids_of_its_slow_form(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(ESM))
    slow = transformers.EsmTokenizer(str(tmp_path / "vocab.txt"))
    slow.save_pretrained(tmp_path / "esm")
    ours, generator = load_pretrained(str(tmp_path / "esm")), random.Random(0)
    pieces = [*ESM, " ", "\n", "J", "*", "mk", "é"]
    texts = ["".join(generator.choices(pieces, k=generator.randint(1, 30))) for _ in range(300)]
    for framed in (False, True):
        assert ours.encode(texts, framed) == slow(texts, add_special_tokens=framed)["input_ids"]
    assert (ours.size, ours.bos, ours.padding, ours.eos, ours.mask) == (33, 0, 1, 2, 32)
    assert ours.decode(ours.encode(["MKTAY"])[0]) == "MKTAY"


def test_another_slow_tokenizer_is_refused_by_name(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="ByT5Tokenizer has no fast form"):
        load_pretrained(str(tmp_path))
