"""Mixture-of-experts layers whose weights are offloaded to host memory."""
