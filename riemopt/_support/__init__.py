"""Plumbing that knows nothing of manifolds.

Any folder may use `checks` for arguments, `warn` for warnings, `atomic`, `archive` and `timer` for files and
checkpoints, `checksum` and `transcript` to know data and functions again, `vectorise`, `drawing`,
`indexing` and `replay` to map a user's function, `randomness` and `validation` for one thread's state around
it, `modes` for what PyTorch is doing to a tensor, and `devices` for what its device lacks.
`tensors` reads what PyTorch keeps privately about one. `hot_path` and `dispatch` hold the rest of
its private API, and all five find that through `private`. `imports` gives modules their other names.
"""
