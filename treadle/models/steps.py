"""A model's compiled steps. Each is one plan, which serves every token count, position and cache size of its class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import ops
from treadle.graph import Tensor, elementwise
from treadle.graph.tensor import identity
from treadle.models.config import Config
from treadle.models.decoder import LayerCache, Places, decoder, output_logits
from treadle.models.parameters import Parameters
from treadle.motifs.rows import op

#: The rows of a batch's state, which has a column for each sequence.
TOKEN, POSITION, ROW, LENGTH, SEED = range(5)


@op
def assign(value: Tensor) -> Tensor:
    return value


def _caches(memory: Sequence[Tensor], visible: Any, sequence: Any = None) -> list[LayerCache]:
    """Each array is [H_kv, B, S, D], so that a head's keys lie together. Attention looks at `visible` of them."""
    rows = [
        array.reshape(array.shape[0], array.shape[1] * array.shape[2], array.shape[3]).transpose(1, 0, 2)
        for array in memory
    ]
    seen = [array.transpose(1, 2, 0, 3)[:, :visible] for array in memory]
    seen = seen if sequence is None else [view[sequence][None] for view in seen]
    return [LayerCache(*rows[first : first + 2], *seen[first : first + 2]) for first in range(0, len(memory), 2)]


class Steps:
    def __init__(self, config: Config, model: Parameters) -> None:
        self.config, self.model = config, model
        self.read, self.choose, self.decode = op(self._read), op(self._choose), op(self._decode)

    def hidden(self, tokens: Tensor, places: Places, caches: Sequence[LayerCache], only_last: bool = False) -> Tensor:
        """A model that is described some other way replaces this and `logits`."""
        return decoder(self.config, self.model, tokens, places, caches, only_last)

    def logits(self, x: Tensor) -> Any:
        return output_logits(self.config, self.model, x)

    def _read(self, chunk: Tensor, memory: Sequence[Tensor], sequence: int, visible: int, wanted: str) -> Tensor | None:
        """Runs part of one prompt. `chunk` is laid out like a state, with a column for each token.

        It returns the logits of "all" its tokens, the hidden state of the "last", or "nothing".
        """
        places = Places(chunk[POSITION][None], chunk[ROW], chunk[LENGTH, :1])
        caches = _caches(memory, visible, sequence)
        x = self.hidden(chunk[TOKEN][None], places, caches, wanted == "last")[0]
        return self.logits(x) if wanted == "all" else x if wanted == "last" else None

    def _choose(self, x: Tensor, state: Tensor, sampling: Sequence[Any] | None, sequence: int | None = None) -> None:
        """Puts the token that follows each hidden state into the state: into one sequence's column, or all."""
        own, logits = state if sequence is None else state[:, sequence, None], self.logits(x)
        token = ops.sample(logits, own[SEED], *sampling) if sampling else ops.argmax(logits)
        assign(elementwise(identity, token.reshape(-1, 1), result_type=state.dtype), out=own[TOKEN, :, None])

    def _decode(self, state: Tensor, memory: Sequence[Tensor], visible: int, sampling: Sequence[Any] | None) -> None:
        """Advances every sequence by one token, with nothing from the host."""
        assign(state[POSITION:] + 1, out=state[POSITION:])
        places = Places(state[POSITION, :, None], state[ROW], state[LENGTH])
        x = self.hidden(state[TOKEN, :, None], places, _caches(memory, visible))
        self._choose(x[:, 0], state, sampling)
