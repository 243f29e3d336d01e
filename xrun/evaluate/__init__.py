"""`xrun eval`: perplexity on a text, and the KL divergence of models from a reference model."""
