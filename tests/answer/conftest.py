import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

import xrun
from tests.answer.replies import VOCABULARY, speaking
from tests.support.tiny import write_tokenizer
from xrun.prompt.tokenizer import Tokenizer as XrunTokenizer

TAGS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>'),
)
LLAMA_2_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[INST] {{ message['content'] }} [/INST]{% endfor %}"
)


def write_sentencepiece(folder):
    """Llama 2's kind: BOS is added, a space leads the text, and rare characters become bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁", "s"), ("k", "y")]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("[INST]", "[/INST]")])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=LLAMA_2_TEMPLATE,
    ).save_pretrained(folder)


def load(factory, write):
    folder = factory.mktemp("tokenizer")
    write(folder)
    return XrunTokenizer(folder, "tiny")


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return load(tmp_path_factory, write_tokenizer)


@pytest.fixture(scope="session", params=["spelt", "added", "special"])
def tagged(request, tmp_path_factory):
    """A tokenizer that has the tags of tool calls as plain text, added tokens or special tokens."""

    def write(folder):
        write_tokenizer(folder)
        if request.param != "spelt":
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            special = request.param == "special"
            add = tokenizer.add_special_tokens if special else tokenizer.add_tokens
            add([AddedToken(tag, normalized=False, special=special) for tag in TAGS])
            tokenizer.save(str(folder / "tokenizer.json"))

    return load(tmp_path_factory, write)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return load(tmp_path_factory, write_sentencepiece)


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def llms(tiny, tmp_path_factory):
    """Tiny models with Harmony's and Gemma 4's tags and templates."""
    source, folder = tiny("llama", vocab_size=VOCABULARY), tmp_path_factory.mktemp("replies")
    options = {"max_model_len": 512, "dtype": "float32"}
    return {x: xrun.load(speaking(source, folder / x, x), **options) for x in ("harmony", "gemma4")}
