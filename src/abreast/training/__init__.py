"""The one training loop with its hooks, and what each worker of `abreast train` runs."""
