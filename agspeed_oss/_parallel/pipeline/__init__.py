"""Pipeline parallelism: stages, microbatches and their schedule."""
