"""`treadle suite --model`: a model's own steps, run on a device and judged against float64."""

from dataclasses import replace

import numpy as np

from treadle.models.checkpoint import Checkpoint
from treadle.models.model import cache_form, default_cache
from treadle.models.parameters import Parameters
from treadle.models.planning import StepClass, step_classes
from treadle.models.steps import POSITION, SEED, TOKEN, Steps
from treadle.runtime import Array, Device
from treadle.suite.judge import Verdict, WrongResult
from treadle.suite.reference.decoder import Decoder, slack
from treadle.suite.reference.estimate import F32_PROMISE

#: It reaches every family of routes, and two classes of cache size.
CONTEXT = 256
_SIMULATED_CONTEXT, _SIMULATED_TOKENS = 65, (8, 65)
#: The device's rounding is one more draw of the errors that the reference's trials draw. The length of a vector of
#: many such errors varies little between draws, so four times the longest leaves no room for chance.
_MARGIN = 4
#: A chosen token says little about the other logits, so `choose` runs on this many hidden states.
_CHOICES = 16


def model_cases(checkpoint: Checkpoint, device: str, context: int = CONTEXT) -> dict[str, StepClass]:
    simulated, on_gpu = device.startswith("sim:"), not device.startswith("cpu")
    classes = step_classes(on_gpu, min(_SIMULATED_CONTEXT if simulated else context, checkpoint.config.context))
    return {
        str(each): each for each in classes if not simulated or each.step != "read" or each.tokens in _SIMULATED_TOKENS
    }


def fewest_layers(checkpoint: Checkpoint) -> Checkpoint:
    """One layer of each combination of formats and window, and then the last, whose cache shows what they gave."""
    config, tensors = checkpoint.config, checkpoint.tensors
    layers = [
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in (f"blk.{number}." for number in range(config.layers))
    ]
    kinds = [(window, *(each.format for each in layer.values())) for window, layer in zip(config.windows, layers)]
    # A lone layer is both first and last, and so has kernels that two copies of it would lack.
    kept = [*map(kinds.index, dict.fromkeys(kinds)), config.layers - 1] if config.layers > 1 else [0]
    return replace(
        checkpoint,
        config=replace(config, layers=len(kept), windows=tuple(config.windows[number] for number in kept)),
        tensors={name: tensor for name, tensor in tensors.items() if not name.startswith("blk.")}
        | {f"blk.{new}.{name}": tensor for new, old in enumerate(kept) for name, tensor in layers[old].items()},
    )


class ModelJudge:
    def __init__(self, checkpoint: Checkpoint, quantize: str | None, device: Device, seed: int) -> None:
        short = fewest_layers(checkpoint)
        self.config, self.device, self.random = short.config, device, np.random.default_rng(seed)
        on_device, on_host = (Parameters(short, place, quantize, lambda weight: None) for place in (device, None))
        self.steps, self.reference = Steps(self.config, on_device), Decoder(self.config, on_host, self.random)
        self.cache_type = cache_form(default_cache(on_device, device.is_host), self.config.head_dim)[0]
        self._verdicts: list[Verdict] = []

    def __call__(self, case: StepClass) -> Verdict:
        """The verdict on the result that is nearest to its limit. Raises WrongResult."""
        self._verdicts = []
        if case.step == "choose":
            self._choose()
        else:
            self._advance(case)
        return max(self._verdicts, key=lambda verdict: verdict.error / verdict.limit, default=Verdict())

    def _choose(self) -> None:
        hidden = self.random.standard_normal((_CHOICES, self.config.hidden), np.float32)
        logits = self.reference.logits(self.reference.trials(hidden))
        for row in range(_CHOICES):
            state = Array.of(np.full((SEED + 1, 1), -1), self.device)
            self.steps.choose(Array.of(hidden[row, None], self.device), state, None, 0)
            _check_token(int(state.numpy()[TOKEN, 0]), logits[:, row, None])

    def _advance(self, case: StepClass) -> None:
        """The tokens follow random keys and values, and the cache's rows after them hold NaN."""
        config, start = self.config, (case.keys - case.tokens) * 3 // 4
        length, tokens = start + case.tokens, self.random.integers(config.vocab, size=case.tokens)
        shape = (2 * config.layers, config.kv_heads, 1, case.keys, config.head_dim)
        before = self.random.standard_normal(shape, np.float32).astype(self.cache_type.numpy)
        before[..., start:, :] = np.nan
        memory, places = [Array.of(cache.copy(), self.device) for cache in before], np.arange(start, length)
        if case.step == "decode":
            result = Array.of(np.array([tokens, places - 1, places - 1, places, [0]]), self.device)
            self.steps.decode(result, memory, case.keys, None)
        else:
            chunk = Array.of(np.stack([tokens, places, places, np.full(case.tokens, length)]), self.device)
            result = self.steps.read(chunk, memory, 0, case.keys, case.wanted)
        after = np.stack([cache.numpy() for cache in memory])
        if np.delete(after, places, -2).tobytes() != np.delete(before, places, -2).tobytes():
            raise WrongResult("a cache was written outside the tokens' rows")
        caches = [cache[:, 0].swapaxes(0, 1) for cache in after]

        def settle(layer: int, expected: list[np.ndarray], positions: np.ndarray) -> np.ndarray:
            written = zip(("keys", "values"), caches[2 * layer :], expected)
            parts = {f"layer {layer}'s {name}": (cache[positions], trials) for name, cache, trials in written}
            return self._nearest(parts, positions)

        hidden, positions = self.reference.hidden(tokens, length, caches, settle)
        if case.step == "decode":
            state = result.numpy()[:, 0]
            if (advanced := state[POSITION:SEED].tolist()) != [start, start, length]:
                raise WrongResult(f"the position, row and length are {advanced}, not {[start, start, length]}")
            _check_token(int(state[TOKEN]), self.reference.logits(hidden))
        elif case.wanted == "last":
            self._nearest({"the hidden state": (result.numpy().repeat(len(positions), 0), hidden)}, positions)

    def _nearest(self, parts: dict[str, tuple[np.ndarray, np.ndarray]], positions: np.ndarray) -> np.ndarray:
        """Each token's row that is nearest to the device's results, which must be within the limit of that row."""
        errors, limits = np.empty((2, len(parts), len(positions)))
        for place, (actual, trials) in enumerate(parts.values()):
            trials = trials.reshape(*trials.shape[:2], -1)
            size = np.maximum(np.linalg.norm(trials[0], axis=-1), np.finfo(np.float32).tiny)
            errors[place] = np.linalg.norm(actual.reshape(len(positions), -1) - trials[0], axis=-1) / size
            drawn = np.linalg.norm(trials[1:] - trials[0], axis=-1).max(0) / size
            limits[place] = np.maximum(_MARGIN * drawn, F32_PROMISE)
        shares = np.nan_to_num(errors / limits, nan=np.inf)
        order = np.lexsort((shares.max(0), positions))
        rows = order[np.unique(positions[order], return_index=True)[1]]
        for place, name in enumerate(parts):
            worst = rows[shares[place, rows].argmax()]
            self._verdicts.append(verdict := Verdict(float(errors[place, worst]), float(limits[place, worst])))
            if not verdict.error <= verdict.limit:
                raise WrongResult(
                    f"{name} at position {positions[worst]}: the relative L2 error is {verdict.error:.3g}; "
                    f"the limit is {verdict.limit:.3g}"
                )
        return rows


def _check_token(token: int, logits: np.ndarray) -> None:
    exact = logits[0]
    if not 0 <= token < exact.shape[-1] or not (exact[:, token] >= exact.max(-1) - slack(logits)).any():
        raise WrongResult(f"token {token} was chosen, and its logit is not near that of the best, {exact[0].argmax()}")
