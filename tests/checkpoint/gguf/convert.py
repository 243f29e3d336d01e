"""Runs llama.cpp's converter on a tiny checkpoint, whose tokenizer it cannot know."""

import os
import sys

if __name__ == "__main__":
    sys.path[:0] = [os.environ["LLAMA_CPP"], f"{os.environ['LLAMA_CPP']}/gguf-py"]
    import conversion.base
    import conversion.gemma
    import convert_hf_to_gguf

    conversion.base.TextModel.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
    conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    convert_hf_to_gguf.main()
