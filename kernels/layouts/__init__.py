"""How tensors lie in device memory. The kernels' side of each layout is in sycl/."""
