"""`xrun doctor`: checks of the machine, the kernels and the collectives between ranks."""
