"""The training loop, and all code that uses numba.

Other folders take `Stages` and `Plan` (stages), `Training` (training) and the kernels of `closure` and
`ranking`. They import them late, since numba is slow to load.
"""
