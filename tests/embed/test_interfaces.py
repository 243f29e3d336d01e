"""The shell and the server give what the Python API gives."""

import json

import numpy as np
import openai
import pytest

import xrun
from tests.serve.served import user
from tests.support.embedders import TEXTS
from xrun.cli.main import main

LONG = "the quick brown fox " * 100


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path):
    def run(*words, pipe=b""):
        (tmp_path / "pipe").write_bytes(pipe)
        with (tmp_path / "pipe").open() as file:
            monkeypatch.setattr("sys.stdin", file)
            code = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return code, list(map(json.loads, out.splitlines())), err

    return run


def test_embed_takes_lines_as_people_save_them(shell, embedder):
    pipe = "blue sky\r\n\rcafé\r\n".encode("utf-16")
    code, rows, _ = shell("embed", "-m", embedder, "--dimensions", 8, pipe=pipe)
    assert (code, [row["line"] for row in rows]) == (0, [1, 3])
    expected = xrun.load(embedder).embed(["blue sky", "café"], dimensions=8)
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-6)


def test_a_long_file_is_named_before_anything_is_written(shell, embedder, tmp_path):
    files = tmp_path / "a.txt", tmp_path / "b.txt"
    for file, text in zip(files, ("blue", LONG), strict=True):
        file.write_text(text)
    code, rows, err = shell("embed", "-m", embedder, *files)
    assert (code, rows) == (2, [])
    assert all(x in err for x in ("takes 256", "--truncate", f"file {files[1]}"))
    _, rows, _ = shell("embed", "-m", embedder, "--truncate", *files)
    assert [row["file"] for row in rows] == list(map(str, files))


def test_rerank_writes_the_best_lines(shell, reranker):
    lines = TEXTS[:6]
    _, rows, _ = shell(
        "rerank", "-m", reranker, "sky", "--top-n", 3, pipe="\n".join(lines).encode()
    )
    expected = xrun.load(reranker).rerank("sky", lines, top_n=3)
    assert rows == [{"line": x + 1, "relevance_score": y, "text": lines[x]} for x, y in expected]


def test_the_wrong_command_says_which_is_right(shell, embedder):
    assert shell("embed", "-m", embedder)[0] == 2
    bench = ["bench", "--dataset", "random", "--input-len", 8]
    for words in (["chat", "--no-stdin", "Hi"], bench, ["eval", "--window", 64]):
        code, _, err = shell(*words, "-m", embedder, pipe=b"Some text to score.")
        assert (code, "xrun embed" in err) == (2, True), err


def test_quantize_refuses_a_reranker(shell, reranker, tmp_path):
    code, _, err = shell("quantize", "-m", reranker, "-o", tmp_path / "out")
    assert (code, "--quantization int8" in err) == (3, True)


def test_the_plan_says_what_comes_out(embedder, capsys):
    assert main(["plan", "-m", str(embedder), "--card", "b580"]) == 0
    assert "96 values, normalized, by mean pooling" in capsys.readouterr().out


def test_openais_client_gets_embeddings(serve, embedder):
    served = serve(embedder, max_model_len=None)
    create, expected = served.openai.embeddings.create, served.llm.embed(TEXTS, dimensions=16)
    for more in ({}, {"encoding_format": "float"}):  # The client asks for base64 by default.
        reply = create(model="any", input=TEXTS, dimensions=16, **more)
        np.testing.assert_allclose([x.embedding for x in reply.data], expected, atol=1e-6)
    assert create(model="any", input="blue").usage.prompt_tokens == 2 + len(
        served.llm.tokenizer.encode("blue", framed=False)
    )
    cut = create(model="any", input=LONG, extra_body={"truncate_prompt_tokens": -1})
    assert cut.usage.prompt_tokens == 256
    for given, message in (
        (LONG, "tokens, and the model takes 256.* with truncate"),
        ([[5, 6]], "check_embedding_ctx_length"),
        ([], "1 to 2,048 texts"),
        (["a"] * 2049, "1 to 2,048 texts"),
        (["a", None], "Text 2 must be a string"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            create(model="any", input=given)
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        served.openai.chat.completions.create(model="any", messages=user("Hi"))


def test_the_rerank_route(serve, reranker):
    served, documents = serve(reranker, max_model_len=None), TEXTS[:6]
    body = {"query": "sky", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 4}
    results = served.http.post("/v1/rerank", json=body | {"return_documents": True}).json()[
        "results"
    ]
    expected = served.llm.rerank("sky", documents, top_n=4)
    assert [x["document"]["text"] for x in results] == [documents[x["index"]] for x in results]
    assert [x["index"] for x in results] == [x.index for x in expected]
    scores = [x["relevance_score"] for x in results]
    assert scores == pytest.approx([x.relevance_score for x in expected], abs=1e-5)
    assert served.http.post("/v1/rerank", json={"documents": ["a"]}).status_code == 400
