"""A tiny random model of each family, as transformers saves it, with a toy tokenizer of the family's kind."""

import functools
import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import VOCABULARY, WORDS, toy_text

FAMILIES = ["distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_OWN_KEYS = {
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "modernbert": _SHAPE | {"local_attention": 8, "classifier_pooling": "mean", "attention_dropout": 0.1},
    "roberta": _SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
}


def config_of(family, **keys):
    """The content of a config.json, without the vocabulary's size."""
    own = _OWN_KEYS.get(family.removeprefix("xlm-"), _SHAPE)
    return {"model_type": family, "max_position_embeddings": 50, "initializer_range": 0.1, **own, **keys}


@functools.cache
def byte_pairs(*special):
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=345, special_tokens=list(special), initial_alphabet=alphabet)
    library.train_from_iterator([toy_text(50).replace("\n", " ")], trainer)
    return library.to_str()


def write_tokenizer(family, folder):
    """In the files, and with as few settings, as the family's published models have."""
    folder.mkdir(parents=True, exist_ok=True)
    if family in ("distilbert", "mpnet"):
        tokens = [*ROBERTA_SPECIALS * (family == "mpnet"), *VOCABULARY.tokens]
        (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens))
        return len(tokens)
    if family == "xlm-roberta":
        pieces = [*ROBERTA_SPECIALS, *(f"▁{word}" for word in WORDS), *"▁.,xy", "xy", *"ÁBÉ"]
        library = tokenizers.Tokenizer(models.Unigram([(piece, -len(piece) / 7) for piece in pieces], 3))
        library.add_special_tokens(ROBERTA_SPECIALS)
        library.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), False, False)
    elif family == "roberta":
        library = tokenizers.Tokenizer.from_str(byte_pairs(*ROBERTA_SPECIALS))
        library.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    else:
        library = tokenizers.Tokenizer.from_str(byte_pairs(*VOCABULARY.tokens[:5]))
        library.normalizer = normalizers.NFC()
        library.add_tokens(["  ", "   "])
        library.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
        )
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "mask_token": "[MASK]"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    library.save(str(folder / "tokenizer.json"))
    return library.get_vocab_size()


def write_start(family, folder, **keys):
    """A tokenizer and a config, for `--vocab` and `--model`."""
    size = write_tokenizer(family, folder)
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2) | {"pad_token_id": 0}
    content = config_of(family, vocab_size=size, **(ids if family == "modernbert" else {}), **keys)
    (folder / "config.json").write_text(json.dumps(content))
    return folder


def write_with_transformers(family, folder, head, **keys):
    """`head` is what follows AutoModel in the class's name. No weight is 0 or 1, so that each of them matters."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(write_start(family, folder, **keys))
    model = getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
