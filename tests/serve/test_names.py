"""The model that a request names."""

import struct
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import openai
import pytest
from huggingface_hub import constants

from tests.serve.served import user
from tests.serve.test_command import started
from xrun.options import EngineOptions
from xrun.serve.errors import HttpError
from xrun.serve.names import Catalog, is_another_model
from xrun.serve.options import ServerOptions
from xrun.serve.process import ServerSpec

FILES = {
    "Owner--Plain": ["model.safetensors"],
    "owner--planned": ["config.json"],
    "owner--gguf": ["m-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"],
}


def gguf_start(architecture):
    key, value = (
        struct.pack("<Q", len(x)) + x.encode() for x in ("general.architecture", architecture)
    )
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + struct.pack("<I", 8) + value


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    def place(repository):
        return tmp_path / f"models--{repository}" / "snapshots" / "abc"

    for repository, files in FILES.items():
        for path in (place(repository) / file for file in files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gguf_start("llama") if path.suffix == ".gguf" else b"")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return place


@pytest.mark.parametrize(
    ("repository", "file", "others"),
    [
        ("Owner--Plain", "", {"owner/gguf", "owner/gguf:q4_k_m", "owner/gguf:Q8_0"}),
        ("owner--gguf", "m-Q4_K_M.gguf", {"Owner/Plain", "owner/plain", "owner/gguf:Q8_0"}),
    ],
)
def test_only_other_downloads_are_other_models(snapshot, repository, file, others):
    served = SimpleNamespace(
        folder=snapshot(repository), path=snapshot(repository) / file, adapter=None
    )
    names = ["Owner/Plain", "owner/plain", "owner/planned", "owner/gguf", "owner/gguf:q4_k_m"]
    names += ["owner/gguf:Q8_0", "owner/gguf:Q2_K", "gpt-5", "..", "*", "\0", "\ud83d", "x" * 5000]
    assert {name for name in names if is_another_model(name, served, {})} == others


def test_another_model_is_a_404_in_each_protocol(llama, snapshot):
    asked = {"model": "owner/plain", "messages": user("Hi"), "max_tokens": 1}
    with pytest.raises(openai.NotFoundError, match="has only the model"):
        llama.openai.chat.completions.create(**asked)
    with pytest.raises(openai.NotFoundError, match="has only the model"):
        llama.openai.responses.create(model="owner/plain", input="Hi", stream=True)
    with pytest.raises(anthropic.NotFoundError) as raised:
        llama.anthropic.messages.create(**asked)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    assert llama.anthropic.messages.create(**asked | {"model": "claude-x"}).usage.output_tokens == 1


def test_a_models_entry_is_found_in_any_case(llama):
    (name,) = llama.service.names
    assert llama.openai.models.retrieve(name.upper()).id == name


def catalog_of(default, keys=None, **presets):
    def spec_of(name):
        engine = EngineOptions(model=presets.get(name, name))
        return ServerSpec(name=name, engine=engine, server=ServerOptions(), keep_alive_s=1)

    return Catalog(
        spec_of(default), {name: name == "same" for name in presets}, spec_of, keys or {}
    )


def any_key(key):
    pass


def test_a_router_finds_presets_and_downloads_and_gives_other_names_the_default(snapshot, tmp_path):
    catalog = catalog_of("owner/plain", same="owner/plain", mine=str(tmp_path), far="owner/planned")
    quants = ["owner/gguf:Q4_K_M", "owner/gguf:Q8_0"]
    assert catalog.names() == ["owner/plain", "same", "mine", *quants]
    wanted = {"mine": "mine", "OWNER/gguf:q8_0": quants[1], "owner/gguf:m-Q4_K_M.gguf": quants[0]}
    others = [None, 7, "", "same", "Owner/Plain", "gpt-5", "owner/planned", "owner/gguf:Q2_K"]
    paths = [str(tmp_path), str(snapshot("owner--gguf")), "..", "*", "\0", "\ud83d", "x" * 5000]
    wanted |= dict.fromkeys(others + paths, "owner/plain")
    assert {name: catalog.find(name, any_key).name for name in wanted} == wanted
    for name, advice in (("far", "xrun models pull far"), ("owner/gguf", ", ".join(quants))):
        with pytest.raises(HttpError, match=advice):
            catalog.find(name, any_key)
    assert catalog_of(quants[1]).find("owner/gguf", any_key).name == quants[1]


@pytest.mark.parametrize(
    ("file", "content", "is_listed"),
    [
        ("model.safetensors", b'{"model_type": "gemma3_text"}', True),
        ("model.safetensors", b'{"model_type": "t5"}', False),
        ("model.safetensors", b'{"model_type": "qwen3", "dflash_config": {}}', False),
        ("model.safetensors", b"{", False),
        ("unet/model.safetensors", b"{}", False),
        ("pytorch_model.bin", b'{"model_type": "llama"}', False),
        ("m-Q8_0.gguf", gguf_start("qwen3"), True),
        ("m-Q8_0.gguf", gguf_start("bert"), False),
        ("m-Q8_0.gguf", b"", False),
    ],
)
def test_only_downloads_that_xrun_can_run_are_listed(snapshot, file, content, is_listed):
    catalog = catalog_of("owner/plain")
    before, path = catalog.names(), snapshot("owner--new") / file
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    (snapshot("owner--new") / "config.json").write_bytes(content)
    assert len(catalog.names()) == len(before) + is_listed


def test_every_name_that_reaches_a_preset_needs_its_key(snapshot):
    keys = {"first": "a", "same": "b", "owner/gguf:Q8_0": "c", "far": "d"}
    catalog = catalog_of(
        "owner/plain", keys | {"owner/plain": "hidden"}, **dict.fromkeys(keys, "owner/planned")
    )
    default = replace(catalog.default, preset="first", server=ServerOptions(api_key="router"))
    catalog = replace(
        catalog, default=default, presets={**catalog.presets, "first": True, "twin": True}
    )
    wanted = dict.fromkeys(["first", "twin", "owner/plain", "OWNER/PLAIN", "gpt-5", None], "a")
    wanted |= {"same": "b", "OWNER/gguf:q8_0": "c", "far": "d"}
    wanted |= dict.fromkeys(["owner/gguf:Q4_K_M", "owner/gguf"], "router")
    asked = []
    for name in wanted:
        with suppress(HttpError):  # The key is asked for before any other refusal.
            catalog.find(name, asked.append)
    assert asked == list(wanted.values())


@pytest.mark.full
def test_a_preset_is_answered_only_if_it_is_the_served_one(python, tiny, tmp_path, monkeypatch):
    model = f'model = "{tiny("llama")}"\n'
    presets = {
        "served": f'{model}system = "Be brief."\nmax-model-len = 64',
        "plain": model,
        "pirate": f'{model}system = "Be a pirate."',
        "other": 'model = "owner/other"',
    }
    text = "".join(f"[presets.{name}]\n{table}\n" for name, table in presets.items())
    (config := tmp_path / "config.toml").write_text(text)
    monkeypatch.setenv("XRUN_CONFIG", str(config))
    _, http = started(python, "--model", "served", "--max-model-len", 128)
    body = {"prompt": "Hi", "max_tokens": 1}
    found = {
        name: http.post("/v1/completions", json=body | {"model": name}).status_code
        for name in [*presets, "unknown"]
    }
    assert found == {"served": 200, "plain": 404, "pirate": 404, "other": 404, "unknown": 200}
