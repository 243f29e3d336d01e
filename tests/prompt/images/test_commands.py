import json
import os
from pathlib import Path

import pytest

from tests.support.pictures import data_url, encoded, image_part, noise, reference_answer, tiff

WIDE, TALL = noise(56, 24), noise(20, 70, seed=1)


@pytest.fixture
def model(tiny):
    return tiny("hunyuan_vl")


@pytest.fixture
def run(xrun, model, tmp_path, monkeypatch):
    """Gives the exit code, the JSON lines and standard error, from a folder with two images."""
    monkeypatch.chdir(tmp_path)
    WIDE.save("wide.png")
    TALL.save("tall one.webp", lossless=True)

    def command(name, *arguments, model=model):
        flags = ["--json", "--no-stdin"] if name == "chat" else []
        flags += ["--max-tokens", 8, "--ignore-eos"]
        code, out, err = xrun(name, *flags, *arguments, model=model)
        return code, [json.loads(line) for line in out.split("\n")[:-1]], err

    return command


def texts(lines):
    return {
        line["custom_id"]: line["error"]["message"]
        if line["error"]
        else line["response"]["body"]["choices"][0]["message"]["content"]
        for line in lines
    }


def row(url):
    content = [image_part(url), {"type": "text", "text": "Read"}]
    return json.dumps({"body": {"messages": [{"role": "user", "content": content}]}}) + "\n"


def test_a_session_keeps_images_after_their_files_are_gone(run, family, loads):
    images = ["--image", "wide.png", "--image", "tall one.webp"]
    _, (first,), _ = run("chat", "--session", "s.json", *images, "Read", model=family)
    wanted = reference_answer(family, [WIDE, TALL, "Read"])
    assert first["token_ids"] == wanted.tokens
    Path("wide.png").unlink()
    _, (second,), _ = run("chat", "--session", "s.json", "Why?", model=family)
    turns = [WIDE, TALL, "Read"], first["text"], "Why?"
    assert second["token_ids"] == reference_answer(family, *turns).tokens
    assert loads == [True, True]


def test_a_session_is_never_saved_too_large_to_read(run, monkeypatch):
    run("chat", "--session", "s.json", "Hi")
    before = Path("s.json").read_bytes()
    monkeypatch.setattr("xrun.cli.chat.session.MAX_SESSION_BYTES", 2000)
    code, answers, err = run("chat", "--session", "s.json", "--image", "wide.png", "Read")
    assert (code, len(answers), Path("s.json").read_bytes()) == (4, 1, before)
    assert "would hold more than" in err


def test_an_image_in_a_conversation(run, model, monkeypatch, loads):
    lines = ["Hi", "/image gone.png", "/image 'tall one.webp'", "/image wide.png", "/undo", "Read"]
    typed = iter([*lines, "/regen", "/exit"])
    monkeypatch.setattr("xrun.cli.chat.command.stdin_is_terminal", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: next(typed))
    code, (first, second, again), err = run("chat")
    wanted = reference_answer(model, "Hi", first["text"], [TALL, "Read"]).tokens
    assert (code, second["token_ids"], again["token_ids"]) == (0, wanted, wanted)
    assert "gone.png cannot be read" in err
    assert loads == [False, True]


@pytest.mark.parametrize(
    "arguments",
    [("chat", "--image", "wide.png", "Read"), ("batch", "--prompt", "Read", "wide.png")],
)
def test_a_text_only_model_is_refused_before_it_loads(run, tiny, loads, arguments):
    code, lines, err = run(*arguments, model=tiny("llama"))
    assert (code, lines, loads) == (2, [], [])
    assert "image" in err


def test_max_image_pixels_scales_an_image_down(run, model):
    noise(64, 64).save("page.png")
    _, (answer,), _ = run("chat", "--image", "page.png", "--max-image-pixels", 1024, "Read")
    assert (
        answer["token_ids"]
        == reference_answer(model, [noise(64, 64).resize((32, 32)), "Read"]).tokens
    )


def test_a_batch_of_scans(run, model, loads):
    Path("fax").write_bytes(tiff(WIDE, TALL))
    Path("cut.png").write_bytes(encoded(WIDE)[:500])
    Path("note.txt").write_text("Hello")
    arguments = ["--prompt", "Read", "-o", "out.jsonl", "note.txt", "cut.png", "fax", "wide.png"]
    assert run("batch", *arguments)[0] == 5
    found = texts(map(json.loads, Path("out.jsonl").read_text().split("\n")[:-1]))
    assert "cut.png is damaged" in found.pop("cut.png")
    wide, tall = (reference_answer(model, [image, "Read"]).text for image in (WIDE, TALL))
    note = reference_answer(model, "Hello\n\nRead").text
    assert found == {"note.txt": note, "fax#1": wide, "fax#2": tall, "wide.png": wide}
    assert loads == [True]
    assert run("batch", *arguments, "--resume", "--xdrope-layout", "transformers")[0] == 2
    TALL.save("wide.png")
    code, _, err = run("batch", *arguments, "--resume")
    assert (code, "wide.png differs" in err) == (2, True)


@pytest.mark.parametrize(
    ("piped", "wanted_loads"),
    [pytest.param(False, [True], marks=pytest.mark.full), (True, [False, True])],
)
def test_rows_with_images_after_a_row_of_text(run, model, loads, piped, wanted_loads):
    rows = '{"prompt": "Hi"}\n' + row("wide.png") + row(data_url(TALL)) + row("gone.png")
    Path("in.jsonl").write_text(rows)
    out, into = os.pipe()
    os.write(into, rows.encode())
    os.close(into)
    code, lines, _ = run("batch", "-i", f"/dev/fd/{out}" if piped else "in.jsonl")
    os.close(out)
    found = texts(lines)
    assert "gone.png cannot be read" in found.pop("4")
    turns = {"1": "Hi", "2": [WIDE, "Read"], "3": [TALL, "Read"]}
    assert found == {name: reference_answer(model, turn).text for name, turn in turns.items()}
    assert (code, loads) == (5, wanted_loads)


def test_a_text_only_model_fails_only_the_rows_with_images(run, tiny):
    Path("in.jsonl").write_text(row("wide.png") + '{"prompt": "Hi"}\n')
    code, lines, _ = run("batch", "-i", "in.jsonl", model=tiny("llama"))
    assert (code, [bool(line["error"]) for line in lines]) == (5, [True, False])
    assert "reads only text" in texts(lines)["1"]


def test_only_the_option_lets_a_row_fetch_and_it_fetches_once(run, model, server):
    Path("in.jsonl").write_text(row(f"{server.url}/page.png")[:-2] + ', "fetch_images": true}\n')
    assert "--fetch-images" in texts(run("batch", "-i", "in.jsonl", "--max-model-len", 99)[1])["1"]
    assert not server.asked
    _, lines, _ = run("batch", "-i", "in.jsonl", "--fetch-images")
    assert texts(lines) == {"1": reference_answer(model, [noise(8, 8), "Read"]).text}
    assert server.asked == ["/page.png"]


def test_an_image_is_never_taken_for_the_output_or_the_prompt(run):
    before = Path("wide.png").read_bytes()
    code, _, err = run("batch", "--prompt", "Q", "tall one.webp", "-o", "wide.png", "--overwrite")
    assert (code, Path("wide.png").read_bytes()) == (2, before)
    assert "is an image" in err
    code, _, err = run("chat", "--image", "tall one.webp", "wide.png")
    assert (code, "Repeat --image" in err) == (2, True)


def test_a_page_is_redone_by_its_id_and_a_cut_file_is_an_invalid_one(run):
    WIDE.save("scan.tif", save_all=True, append_images=[TALL])
    Path("cut.png").write_bytes(Path("wide.png").read_bytes()[:-900])
    _, whole, _ = run("batch", "--prompt", "Q", "scan.tif")
    _, lines, _ = run("batch", "--prompt", "Q", "scan.tif#2", "cut.png")
    assert texts(lines)["scan.tif#2"] == texts(whole)["scan.tif#2"]
    assert [line["error"]["code"] for line in lines if line["error"]] == ["invalid_file"]
