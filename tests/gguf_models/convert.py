"""Runs llama.cpp's converter on a tiny checkpoint, whose tokenizer it cannot know."""

import os
import sys

if __name__ == "__main__":
    sys.path[:0] = [os.environ["LLAMA_CPP"], f"{os.environ['LLAMA_CPP']}/gguf-py"]
    import conversion.base
    import convert_hf_to_gguf

    conversion.base.TextModel.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
    convert_hf_to_gguf.main()
