"""Generating with a folder from onnxruntime-genai. Its graph takes the place of the built-in decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import msgspec

from treadle.errors import InputError
from treadle.graph import Tensor
from treadle.lang import f32
from treadle.models.decoder import LayerCache, Places
from treadle.models.model import Model, Progress
from treadle.models.settings import Count, Index, SmallCount, read_json
from treadle.models.steps import Steps
from treadle.models.tokenizer import Tokenizer, folder_tokenizer
from treadle.onnx.files import read_network
from treadle.onnx.network import MICROSOFT, Network
from treadle.onnx.program import Program
from treadle.onnx.values import Value, sizes_array
from treadle.runtime import best_device, open_device

#: These treat each token alone, so a prompt needs them only for its last one.
_BY_TOKEN = ("Add", "Mul", "Div", "Tanh", "Cast", "Identity")


class _Inputs(msgspec.Struct):
    input_ids: str = "input_ids"
    position_ids: str = "position_ids"
    past_key_names: str = "past_key_values.%d.key"
    past_value_names: str = "past_key_values.%d.value"


class _Outputs(msgspec.Struct):
    logits: str = "logits"


class _Decoder(msgspec.Struct):
    filename: str
    head_size: SmallCount
    num_hidden_layers: SmallCount
    num_key_value_heads: SmallCount
    inputs: _Inputs = msgspec.field(default_factory=_Inputs)
    outputs: _Outputs = msgspec.field(default_factory=_Outputs)


class _Model(msgspec.Struct):
    decoder: _Decoder
    context_length: Count
    vocab_size: Count
    eos_token_id: Index | list[Index] = []


class _Settings(msgspec.Struct):
    model: _Model


@dataclass(frozen=True)
class Outline:
    """The part of a `Config` that generation reads."""

    layers: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    stop_tokens: frozenset[int]


class Folder:
    """It stands where a `Checkpoint` does, and also for the `Parameters`, since the graph holds its own weights."""

    weights = ()

    def __init__(self, path: Path) -> None:
        model = read_json(path / "genai_config.json", _Settings).model
        self.path, self.decoder, stops = path.absolute(), model.decoder, model.eos_token_id
        self.config = Outline(
            model.decoder.num_hidden_layers, model.decoder.num_key_value_heads, model.decoder.head_size,
            model.vocab_size, model.context_length, frozenset([stops] if isinstance(stops, int) else stops),
        )  # fmt: skip
        if Path(model.decoder.filename).is_absolute() or ".." in Path(model.decoder.filename).parts:
            raise InputError(f"{path}/genai_config.json names {model.decoder.filename!r}, which leaves the folder")
        self.network = read_network(path / model.decoder.filename)

    @property
    def nbytes(self) -> int:
        constants, used = self.network.constants, {name for node in self.network.nodes for name in node.inputs}
        return sum({constants[n].ctypes.data: constants[n].nbytes for n in used if n in constants}.values())

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return folder_tokenizer(self.path)


def _before_head(network: Network, logits: str) -> str:
    """The input of the last product, or the logits themselves if they do not come from one."""
    producers, name = network.producers(), logits
    while (node := producers.get(name)) is not None:
        computed = [each for each in node.inputs if each and each not in network.constants]
        is_product = node.is_a("MatMul") or node.is_a("MatMulNBits", domain=MICROSOFT)
        if len(computed) != 1 or not (is_product or node.is_a(*_BY_TOKEN)):
            break
        if is_product:
            return computed[0]
        name = computed[0]
    return logits


class GraphSteps(Steps):
    def __init__(self, folder: Folder, program: Program) -> None:
        super().__init__(cast(Any, folder.config), cast(Any, folder))
        self.program, self.names, self._logits = program, folder.decoder.inputs, folder.decoder.outputs.logits
        self._hidden = _before_head(program.network, self._logits)
        self._attentions = [n for n in program.network.nodes if n.is_a("GroupQueryAttention", domain=MICROSOFT)]
        patterns = self.names.past_key_names, self.names.past_value_names
        self._caches = [
            tuple(name.replace("%d", str(layer)) for name in patterns) for layer in range(folder.config.layers)
        ]
        if sorted((node.input(3), node.input(4)) for node in self._attentions) != sorted(self._caches):
            raise InputError(
                f"{folder.path}: generating needs one GroupQueryAttention node for each layer's cache. "
                "Build the model again with that, or run it with treadle.onnx.Session."
            )

    def hidden(self, tokens: Tensor, places: Places, caches: Sequence[LayerCache], only_last: bool = False) -> Tensor:
        """The lengths are given outright, so the graph's sums over an attention mask are left out."""
        given: dict[str, Value] = {self.names.input_ids: tokens, self.names.position_ids: places.positions}
        for names, cache in zip(self._caches, caches):
            given.update(zip(names, (view.transpose(0, 2, 1, 3) for view in (cache.keys, cache.values))))
        for node in self._attentions:
            given |= {node.input(5): places.lengths - 1, node.input(6): sizes_array(caches[0].keys.shape[1:2])}
        hidden: Tensor = self.program.evaluate([self._hidden], given)[0]
        return hidden[:, -1][:, None] if only_last else hidden

    def logits(self, x: Tensor) -> Any:
        return self.program.evaluate([self._logits], {self._hidden: x})[0].astype(f32)


class GraphModel(Model):
    def _make_steps(self, quantize: str | None) -> Steps:
        folder = cast(Folder, self.checkpoint)
        if quantize is not None:
            raise InputError("an ONNX model keeps the weights that it was built with. Leave out quantize.")
        return GraphSteps(folder, Program(folder.network, self.device, shared_cache=True))


def load_genai(
    path: Path,
    device: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    cache: str | None = None,
    precision: str = "default",
    progress: Progress | None = None,
) -> Model:
    if cache is not None and cache.lower() == "q8_0":
        raise InputError("an ONNX model's cache is f32, f16 or bf16, not q8_0")
    chosen = best_device() if device is None else open_device(device)
    folder = Folder(path)
    # Activations that are rounded to bytes lose far more than an f16 cache does.
    rounds = precision != "exact" and any(node.attributes.get("accuracy_level") == 4 for node in folder.network.nodes)
    cache = cache or ("f16" if rounds else "f32")
    return GraphModel(cast(Any, folder), chosen, quantize, context, cache, precision, progress)
