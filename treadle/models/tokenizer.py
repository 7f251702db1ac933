"""Text to token ids and back, with the model's own chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from treadle.errors import InputError
from treadle.models.settings import convert, read_json, read_text

if TYPE_CHECKING:
    import tokenizers

# Unicode sets these noncharacters aside for a program's own use. Put inside a control token's spelling, they keep it
# from matching, and the normaliser, which runs after the matching, takes them out again.
_BREAK = "\ufdd0\ufdef"


class Tokenizer:
    """`named_tokens` holds the spellings that a template may ask for, such as "bos_token"."""

    def __init__(self, backend: "tokenizers.Tokenizer", template: str | None, named_tokens: Mapping[str, str]) -> None:
        from tokenizers import normalizers

        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        # A tokenizer.json saved during training keeps that run's fixed length.
        backend.no_truncation()
        backend.no_padding()
        self.template = template
        self._backend = backend
        self._named_tokens = named_tokens
        self._controls = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """The ids of a raw prompt, in which a control token's spelling is that token.

        `add_special` adds what the model expects around any text: usually BOS or nothing.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}. Give it as UTF-8.") from error
        return self._backend.encode(text, add_special_tokens=add_special).ids

    def chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The ids of a conversation of {"role", "content"} messages, up to where the assistant's reply starts.

        `variables` go to the template, as `enable_thinking=False` does for Qwen3. Only the template writes control
        tokens, BOS among them: a message that spells one out stays text, and cannot end its own turn.
        """
        from treadle.models.chat_template import render

        if self.template is None:
            raise InputError("the model has no chat template. Use its instruct version, or encode a raw prompt.")
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        given = {"messages": self._as_text(messages), "add_generation_prompt": True, **self._named_tokens, **variables}
        return self.encode(render(self.template, given), add_special=False)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_text(item) for item in value]
        if isinstance(value, str):
            for spelling in self._controls:
                value = value.replace(spelling, spelling[:1] + _BREAK + spelling[1:])
        return value

    def decode(self, ids: Iterable[int], keep_special: bool = False) -> str:
        """The text of some ids. Those that only pad the model's vocabulary have none."""
        tokens = list(ids)
        for token in tokens:
            if not hasattr(token, "__index__") or not 0 <= token < 2**32:
                raise InputError(f"a token id is a whole number from 0 to {2**32 - 1}, not {token!r}")
        return self._backend.decode(tokens, skip_special_tokens=not keep_special)

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield text as soon as the ids so far complete it."""
        decoder = IncrementalDecoder(self)
        yield from filter(None, map(decoder.push, ids))
        if rest := decoder.flush():
            yield rest


class IncrementalDecoder:
    """Decodes one sequence a token at a time, holding back a character until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        # SentencePiece drops the space that starts a text, so each piece is decoded after the one before it.
        self._shown: list[int] = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        self._held.append(token)
        text = self._decode(self._shown + self._held)
        return "" if text.endswith("\ufffd") else self._emit(text)

    def flush(self) -> str:
        """Whatever is still held when the sequence ends. An unfinished character shows as U+FFFD."""
        return self._emit(self._decode(self._shown + self._held))

    def _emit(self, text: str) -> str:
        shown = self._decode(self._shown)
        # One stray byte turns a whole run of SentencePiece's byte tokens into U+FFFD, even those already shown.
        piece = text[len(shown) :] if text.startswith(shown) else self._decode(self._held)
        if piece:
            self._shown, self._held = self._held, []
        return piece


class _Spelling(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Spelling | None = None
    eos_token: str | _Spelling | None = None
    unk_token: str | _Spelling | None = None
    pad_token: str | _Spelling | None = None


def folder_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer of a transformers folder, or None if it has none."""
    path = folder / "tokenizer.json"
    if not path.exists():
        if any((folder / name).exists() for name in ("tokenizer.model", "vocab.json", "tokenizer_config.json")):
            raise InputError(f"{path} is missing. Load the tokenizer in transformers and save it, which writes one.")
        return None
    import tokenizers

    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no narrower class
        raise InputError(f"{path} is not a tokenizer that can be read: {error}") from error
    values: dict[str, Any] = {}
    for source in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        given = read_json(source, dict[str, Any], optional=True)
        values |= {key: value for key, value in given.items() if value is not None}
    named = msgspec.structs.asdict(convert(values, _Settings, source))
    template = named.pop("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = next((entry.template for entry in template if entry.name == "default"), None)
    spellings = {key: token if isinstance(token, str) else token.content for key, token in named.items() if token}
    return Tokenizer(backend, template, spellings)
