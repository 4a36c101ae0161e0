"""The interface of transformers' Trainer, on abreast's Engine."""
