"""Tiny embedders and rerankers that sentence-transformers saves, and that it is the oracle for."""

import json

import torch
from tokenizers import Tokenizer, processors

from tests.support.tiny import CORPUS, randomise, write_tokenizer

WORDS = CORPUS.split()
# Texts of 1 to over 100 tokens, so that some share an attention launch and some have their own.
TEXTS = [" ".join(WORDS[at : at + size]) for at, size in enumerate((1, 70, 3, 9, 30, 2, 55, 12))]
TEXTS += ["", "  Ünïcode 你好 🙂 \n"]
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 515}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 300}
OWN = {
    "bert": {"pad_token_id": 0},
    "xlm-roberta": {"pad_token_id": 0, "type_vocab_size": 1},
    "qwen3": {"pad_token_id": 0, "num_key_value_heads": 2, "head_dim": 32},
}


def write_transformer(folder, family, labels=0):
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    config = AutoConfig.for_model(family, **SIZES, **OWN[family], num_labels=labels or 2)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    randomise(model, 0)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    second = int(family == "bert")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair=f"<|im_start|> $A <|im_end|> $B:{second} <|im_end|>:{second}",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    edit_json(folder / "tokenizer_config.json", model_input_names=names, model_max_length=256)
    return folder


def write_embedder(folder, family, mode="mean", normalize=True, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    base = Transformer(str(write_transformer(folder / "base", family)))
    modules = [base, Pooling(SIZES["hidden_size"], mode), *[Normalize()] * normalize]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@torch.no_grad()
def reference_embeddings(folder, texts, **settings):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **settings)


@torch.no_grad()
def reference_ranking(folder, query, documents):
    from sentence_transformers import CrossEncoder

    ranked = CrossEncoder(str(folder), device="cpu").rank(query, documents)
    return [(each["corpus_id"], float(each["score"])) for each in ranked]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
