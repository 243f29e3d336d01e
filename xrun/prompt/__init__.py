"""Messages to tokens: templates, tokenizers and images."""
