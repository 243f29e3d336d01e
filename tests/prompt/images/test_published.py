"""Prompts for the real models, as far as their published files go."""

import json
import shutil

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.support.pictures import noise, reference_answer
from tests.support.real_files import real_file
from tests.support.real_sizes import write_sparse
from xrun.api import LLM
from xrun.options import EngineOptions


def test_the_reference_prompt_of_hunyuanocr(tmp_path):
    """Its vocabulary and template are not among the files, so the question is a single token."""
    data = real_file("hunyuanocr")
    reference = json.loads((data / "prompt_and_positions_reference.json").read_text())
    question, ids = reference["prompt"], reference["input_ids"]
    before, user = reference["rendered_chat_template"].split(question)
    begin, *image = (f"<{name}" for name in before.split("<")[1:])
    end = reference["image_token_span"][1]
    controls = dict(zip([begin, *image, user], [*ids[:3], ids[end], ids[-1]], strict=True))
    backend = Tokenizer(models.WordLevel(controls | {question: ids[end + 1], "?": 0}, "?"))
    backend.add_special_tokens(list(controls))
    template = (
        f"{begin}{{% for part in messages[0].content %}}"
        f"{{{{ part.text or '{''.join(image)}' }}}}{{% endfor %}}{user}"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    shutil.copyfile(data / "config.reconstructed.json", tmp_path / "config.json")
    lines = map(str.split, (data / "tensors.derived.tsv").read_text().splitlines())
    tensors = {name: (dtype, list(map(int, shape.split("x")))) for name, dtype, shape in lines}
    write_sparse(tmp_path / "model.safetensors", tensors)

    llm = LLM(EngineOptions(model=str(tmp_path), backend="torch", max_model_len=4096))
    _, height, width = reference["image_grid_thw"]
    assert llm.encode(question, images=[noise(width * 16, height * 16)]) == [
        *ids[: end + 2],
        ids[-1],
    ]
    assert llm.encode(question, images=[noise(1240, 1754)]).count(ids[2]) == 2202
    assert {120007, 120020} <= llm.stop_ids


def test_the_template_of_qwen3_8(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5_nested"), tmp_path / "model")
    shutil.copyfile(real_file("qwen3.8-27b/chat_template.jinja"), folder / "chat_template.jinja")
    images = [noise(56, 24), noise(20, 70)]
    llm = LLM(EngineOptions(model=str(folder), backend="torch"))
    assert (
        llm.encode("Hi", images=images) == reference_answer(folder, [*images, "Hi"], count=1).prompt
    )
