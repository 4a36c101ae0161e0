"""The private operators of torch that the fast paths call or watch for."""

import torch

flash_attention_forward = torch.ops.aten._flash_attention_forward
efficient_attention_forward = torch.ops.aten._efficient_attention_forward
masked_efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
to_copy = torch.ops.aten._to_copy.default
