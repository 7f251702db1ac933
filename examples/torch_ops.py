"""Treadle inside PyTorch: custom ops under torch.compile, and a transformers model with quantised linear layers.

python torch_ops.py [DEVICE] [BACKEND]
"""

import sys
from importlib.util import find_spec

import torch

import treadle
import treadle.torch
from treadle.lang import tanh
from treadle.torch import ops

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
backend = sys.argv[2] if len(sys.argv) > 2 else "inductor"
torch.manual_seed(0)


@treadle.motif
def softcap(x, cap):
    return cap * tanh(x / cap)


# Your own op needs no shape function and no list of what it changes.
@treadle.torch.custom_op
@treadle.op
def capped_matmul(x, weight):
    return softcap(treadle.ops.matmul(x, weight), 30.0)


weight = treadle.torch.quantize(torch.randn(64, 256), "q8_0")


@torch.compile(fullgraph=True, backend=backend)
def step(x, cache, rows):
    ops.set_rows(cache, capped_matmul(x.sin(), weight), rows)
    return cache.sum(0)


x, cache = torch.randn(1, 256, device=device), torch.zeros(8, 64, device=device)
total = step(x, cache, torch.tensor([5], device=device))
expected = 30 * torch.tanh(x.sin() @ torch.tensor(weight.dequantize(), device=device).T / 30)
assert torch.allclose(cache[5], expected[0], atol=0.3) and torch.equal(total, cache[5])
print("the compiled step wrote row 5 of the cache")

if find_spec("transformers"):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval().to(device)  # Or from_pretrained.
    tokens = torch.tensor([[7]], device=device)
    with torch.no_grad():
        before = model(tokens).logits
        treadle.torch.quantize_linears(model, "q8_0", skip=["lm_head"])
        error = (model(tokens).logits - before).norm() / before.norm()
    assert 0 < error < 0.03
    print(f"with {model.model.layers[0].mlp.up_proj}, the logits move by {error:.1%}")
