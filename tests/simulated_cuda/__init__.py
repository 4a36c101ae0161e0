"""A strict simulated CUDA device for a CPU build of torch. CONTRIBUTING.md says how to use it."""
