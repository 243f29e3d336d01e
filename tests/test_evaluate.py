import io
import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.answer.conftest import load, write_sentencepiece
from tests.support.drive import prompt
from tests.support.oracle import reference_logits
from tests.support.tiny import CORPUS, write_tokenizer
from xrun.api import LLM
from xrun.errors import UsageError
from xrun.evaluate import reading
from xrun.evaluate.evaluation import for_windows, score
from xrun.evaluate.reading import cut_windows, encode_pieces, read_text
from xrun.evaluate.scores import Scores, log_softmax
from xrun.options import EngineOptions


@pytest.fixture(scope="module", params=[write_tokenizer, write_sentencepiece])
def tokenizer(request, tmp_path_factory):
    return load(tmp_path_factory, request.param)


def open_model(folder, **options):
    return LLM(for_windows(EngineOptions(model=str(folder), **options), 80))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("size", [16, 17, 19])
def test_no_piece_splits_a_character_or_a_line_end(monkeypatch, encoding, size):
    monkeypatch.setattr(reading, "CHUNK_BYTES", size)
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 1)
    text = "A plain opening. " + "é\n你🙂\na\n\n" * 40 + "\r"
    data = text.replace("\n", "\r\n").encode(encoding)
    assert "".join(read_text(io.BytesIO(data), "A file")) == text


def test_windows_1252_is_read_even_where_it_looks_like_a_mark(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 5)
    text = "café ÿþ “so” é"
    assert "".join(read_text(io.BytesIO(text.encode("cp1252")), "A file", "cp1252")) == text


@pytest.mark.parametrize("data", [b"text " * 20000 + b"\0", "text".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused(data):
    with pytest.raises(UsageError, match=r"(?s)A file .* UTF-8"):
        list(read_text(io.BytesIO(data), "A file"))


@given(seed=st.integers(0, 2**32), size=st.integers(1, 300))
def test_pieces_give_the_ids_of_the_whole(tokenizer, seed, size):
    parts = [*CORPUS.split(" "), *[" "] * 60, "\n\n", " " * 21, "the" * 9, "<think>", "[INST]"]
    chance = random.Random(seed)
    text = "the sky".join("".join(chance.choices(parts, k=5)) for _ in range(50))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "CHUNK_BYTES", size)
        patch.setattr(reading, "PIECE_CHARACTERS", 300)
        pieces = list(read_text(io.BytesIO(text.encode()), "A file"))
    found = list(encode_pieces(tokenizer, pieces))
    assert found == tokenizer.transformers.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("piece", [CORPUS, "nospaces" * 70, "你好🙂" * 200])
def test_reading_takes_no_more_memory_for_a_longer_text(tokenizer, monkeypatch, piece):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 500)
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 500)

    def peak(count):
        texts = read_text(io.BytesIO(piece.encode() * count), "A file")
        tracemalloc.start()
        try:
            assert sum(1 for _ in encode_pieces(tokenizer, texts)) > count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 2 * peak(4)


def test_each_window_starts_with_bos_if_the_tokenizer_adds_one(tokenizer):
    expected = [[10, 11, 12], [13, 14, 15]]  # A last token alone predicts nothing.
    if tokenizer.transformers.bos_token:
        expected = [[1, 10, 11], [1, 12, 13], [1, 14, 15], [1, 16]]
    assert list(cut_windows(tokenizer, range(10, 17), 3)) == expected


def test_padding_of_the_vocabulary_is_left_out_of_a_comparison():
    scores = Scores()
    row, reference = np.log(np.float32([[1, 1, 8], [3, 1, 1]]))
    scores.add(log_softmax(row), 0)
    scores.compare(log_softmax(row), log_softmax(reference[:2]))
    assert scores.perplexity == pytest.approx(10)
    assert scores.kl_divergence == pytest.approx(0.75 * np.log(1.5) + 0.25 * np.log(0.5))


def test_the_kernels_scores_are_those_of_transformers(tiny):
    folders = tiny("llama"), tiny("llama", rms_norm_eps=3e-3)
    windows = [prompt(80), prompt(80, seed=1), prompt(35)]
    targets = torch.tensor([token for window in windows for token in window[1:]])
    reference, other = (
        torch.cat([reference_logits(folder, window)[:-1] for window in windows]).log_softmax(-1)
        for folder in folders
    )
    # The chunks differ, so the two engines give their rows in groups of different sizes.
    models = [open_model(folders[0]), open_model(folders[1], max_num_batched_tokens=24)]
    threads = torch.get_num_threads()
    scores = score(models, windows)

    for found, expected in zip(scores, (reference, other), strict=True):
        loss = torch.nn.functional.nll_loss(expected, targets)
        assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
        assert found.count == 79 + 79 + 34
    divergence = torch.nn.functional.kl_div(other, reference, log_target=True, reduction="sum")
    agreement = (other.argmax(-1) == reference.argmax(-1)).float().mean().item()
    assert 0.1 < agreement < 1
    assert scores[1].kl_divergence == pytest.approx(divergence.item() / len(targets), rel=1e-4)
    assert scores[1].top1_agreement == pytest.approx(agreement)
    assert torch.get_num_threads() == threads
