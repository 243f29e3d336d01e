"""The layouts of tensors in device memory. Each has a C++ counterpart in kernels/sycl/."""
