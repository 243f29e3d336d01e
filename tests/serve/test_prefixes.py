"""Two conversations in turn, with requests for a title, tags and questions between."""

import random

import pytest

from tests.serve.served import user


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.full), "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"max_num_seqs": None}, marks=pytest.mark.full),
        pytest.param({"max_num_seqs": 1}, marks=pytest.mark.full),
        {"max_num_seqs": 1, "max_model_len": 256, "block_size": 16, "kv_offloading_size": 0.1},
    ],
    ids=["default", "one slot", "offloaded"],
)
def test_each_reads_only_its_last_exchange(serve, tiny, family, options):
    options = {"backend": "sycl", "dtype": "float32", "max_model_len": 2048} | options
    served, choose = serve(tiny(family), **options), random.Random(0)

    def text(length):
        return "".join(choose.choices("qxzjkvw", k=length))

    def ask(messages):
        return served.openai.chat.completions.create(
            model=served.openai.models.list().data[0].id, messages=messages, max_tokens=2
        ).usage

    tasks, histories, known = [text(40) for _ in range(3)], [[], []], [0, 0]
    opening = len(served.llm.tokenizer.encode("<|im_start|>assistant\n"))
    for _ in range(3):
        for index, history in enumerate(histories):
            history += user(text(25))
            usage = ask(history)
            assert usage.prompt_tokens_details.cached_tokens >= known[index]
            known[index] = usage.prompt_tokens - opening
            history.append({"role": "assistant", "content": text(5)})
            for task in tasks:
                ask(user(task + text(50)))
    assert bool(served.scheduler.prefixes._spilled) == ("kv_offloading_size" in options)
