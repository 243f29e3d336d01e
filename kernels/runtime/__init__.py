"""Compiling, loading, checking and launching SYCL kernels."""
