"""Models of other libraries, with their linear layers swapped."""

import copy

import pytest
import torch
import transformers
from oracle import assert_close
from safetensors.torch import load_file

import treadle
from treadle import InputError
from treadle.torch import quantize_linears

TOKENS, Q8_ERROR = torch.tensor([[1, 5, 9]]), 3e-2


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def check_swap(model, run):
    expected = run(model.eval())
    assert_close(found := run(quantize_linears(model, "q8_0")), expected, Q8_ERROR)
    assert_close(run(torch.compile(model, fullgraph=True, backend="eager")), found, Q8_ERROR)


def test_t5_asks_for_a_weights_dtype():
    config = transformers.T5Config(vocab_size=99, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    check_swap(transformers.T5EncoderModel(config), lambda model: model(TOKENS)[0])


@pytest.mark.parametrize("stacked", [False, True])
def test_pytorchs_encoder_leaves_its_fused_path(stacked):
    layer, x = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), torch.randn(1, 3, 64)
    model = torch.nn.TransformerEncoder(layer, 2) if stacked else layer
    check_swap(model, lambda model: model(x, src_key_padding_mask=torch.tensor([[False, False, True]]))[:, :2])


def test_weight_follows_the_model_and_has_no_values():
    model = quantize_linears(torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)).half(), "q8_0")
    assert model[0].weight.dtype == torch.float16
    weight, x = copy.deepcopy(model.float())[0].weight, torch.ones(1, 64)
    assert (weight.dtype, weight.shape, weight.size(1), weight.device) == (torch.float32, (8, 64), 64, x.device)
    for use in (
        lambda: torch.nn.functional.linear(x, weight),
        lambda: x @ weight.T,
        lambda: weight.data.zero_(),
        lambda: torch.tensor(weight),
        lambda: treadle.ops.matmul(x, weight),
        lambda: treadle.quantize(weight, "q4_0"),
        weight.numpy,
    ):
        with pytest.raises(InputError, match="only a shape, dtype and device"):
            use()


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_saves_and_loads(tmp_path, tied):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=tied, **sizes)
    model, other, plain = (transformers.LlamaForCausalLM(config).eval() for _ in range(3))
    quantize_linears(model, "q8_0").save_pretrained(tmp_path)
    quantize_linears(other, "q4_0").load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(InputError, match="load it before quantize_linears"):
        other.load_state_dict(plain.state_dict())
