"""`treadle run`."""

import sys
from itertools import chain
from typing import Annotated

from typer import Argument, Option


def run(
    model: Annotated[str, Argument(metavar="MODEL", help="A GGUF file, a safetensors or ONNX folder, or a hub name.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="Your message to the model.")],
    quantize: Annotated[str | None, Option(metavar="FORMAT", help="Convert the weights, as in q8_0.")] = None,
    device: Annotated[str | None, Option(metavar="D", help="Default: the first GPU, or else the CPU.")] = None,
    max_tokens: Annotated[int, Option(metavar="N", min=0, help="The longest reply.")] = 512,
    temperature: Annotated[float, Option(metavar="X", min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="N", min=0, help="Draw from the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="X", min=0, max=1, help="Draw from this likeliest share.")] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help="Makes the draws repeatable.")] = None,
    context: Annotated[int | None, Option(metavar="N", min=1, help="Lower the limit on prompt plus reply.")] = None,
    cache: Annotated[str | None, Option(metavar="FORMAT", help="Of keys and values: f32, f16, bf16 or q8_0.")] = None,
) -> None:
    """Stream a model's reply to standard output. Progress goes to standard error."""
    from rich.console import Console

    from treadle.loading import load_model
    from treadle.models.batch import refuse_unused_sampling

    refuse_unused_sampling(temperature, top_k, top_p, seed)  # The model would too, but only after its download.
    console = Console(stderr=True, markup=False, highlight=False)
    with console.status("Opening the model") as status:

        def progress(ready: int, total: int) -> None:
            status.update(f"Loading weights and compiling kernels: {ready / 1e6:,.0f} of {total / 1e6:,.0f} MB")

        loaded = load_model(model, device, quantize, context, cache, progress=progress)
        pieces = loaded.stream_text(prompt, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        if not console.is_terminal:  # A log shows no status, so it gets one line.
            console.print(f"Loading {loaded.parameters.nbytes / 1e6:,.0f} MB and compiling for {loaded.device}")
        first = next(pieces, "")
    for piece in chain([first], pieces, ["\n"]):
        sys.stdout.write(piece)
        sys.stdout.flush()
