"""The back end for GPUs. It uses the Triton that comes with PyTorch's CUDA and ROCm builds.

`tile` says how a kernel finds its rows, `emit` writes its `source`, `jit` hands that to Triton, `kernel`
launches it, and `check` compares it with PyTorch operations before it touches a user's tensors. `bundle`
launches many at once. On CPU tensors, Triton's interpreter runs the same source.
"""
