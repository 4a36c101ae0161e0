"""The package's version. pyproject.toml reads it here, so it is also known where abreast is not installed."""

VERSION = "0.1.0"
