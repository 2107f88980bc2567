"""The GPU commands: `check` needs a GPU, while `assembly` and `counts` do not. The rest are their helpers."""
