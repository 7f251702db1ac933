"""A tokenizer rebuilt from GGUF metadata, which stores the vocabulary but only names the rules that split text."""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from treadle.errors import InputError, unknown
from treadle.models.gguf_file import GgufFile
from treadle.models.settings import convert
from treadle.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5

# A file has room for one EOS id, and most chat models stop at several tokens.
_TURN_ENDS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    composed: bool = False  # text is first put in Unicode's form NFC
    adds_bos: bool = False  # for files that do not say


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES


def _pattern(words: str, digits: int, after_symbols: str = "") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*|\s*[\r\n]+|{_SPACES}"


_LLAMA3 = _Splitting((_pattern(_WORDS, digits=3),), whole_words=True, adds_bos=True)
_QWEN2 = _Splitting((_pattern(_WORDS, digits=1),), composed=True)
_PRE_TOKENIZERS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _Splitting((_pattern(_CASED_WORDS, digits=1, after_symbols="/"),), whole_words=True, adds_bos=True),
}


class Vocabulary(msgspec.Struct, rename=lambda name: f"tokenizer.ggml.{name}"):
    model: str = "none"
    pre: str | None = None
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    template: str | None = msgspec.field(name="tokenizer.chat_template", default=None)

    def of_type(self, *kinds: int) -> dict[str, int]:
        return {self.tokens[number]: number for number, kind in enumerate(self.token_type) if kind in kinds}

    def ids(self) -> dict[str, int]:
        """Unused tokens only pad the vocabulary to the embedding's size, and have no text."""
        return self.of_type(*set(self.token_type) - {_UNUSED})

    def spelling(self, number: int | None) -> str | None:
        return self.tokens[number] if number is not None and 0 <= number < len(self.tokens) else None

    def stop_tokens(self) -> frozenset[int]:
        stated = {number for number in (self.eos_token_id, self.eot_token_id, self.eom_token_id) if number is not None}
        return frozenset(stated | {number for token, number in self.of_type(_CONTROL).items() if token in _TURN_ENDS})


def read_vocabulary(file: GgufFile) -> Vocabulary:
    vocabulary = convert(file.metadata, Vocabulary, file.path)
    vocabulary.token_type = vocabulary.token_type or [_NORMAL] * len(vocabulary.tokens)
    if len(vocabulary.token_type) != len(vocabulary.tokens):
        raise InputError(f"{file.path} has {len(vocabulary.tokens)} tokens, but {len(vocabulary.token_type)} types")
    return vocabulary


def _byte_level(vocabulary: Vocabulary) -> tuple["tokenizers.Tokenizer", bool]:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    if vocabulary.pre not in _PRE_TOKENIZERS:
        raise unknown("pre-tokenizer", vocabulary.pre, _PRE_TOKENIZERS)
    splitting, ids = _PRE_TOKENIZERS[vocabulary.pre], vocabulary.ids()
    merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    # The library panics on some merges that lead out of the vocabulary.
    if not merges or not all(left in ids and right in ids and left + right in ids for left, right in merges):
        raise InputError("the tokenizer's merges are missing or do not fit its vocabulary. Convert the model again.")
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composed:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(vocabulary.add_space_prefix), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(vocabulary: Vocabulary) -> tuple["tokenizers.Tokenizer", bool]:
    """SentencePiece joins whichever neighbours make the best-scoring piece, so the scores give the merges' order."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    if len(vocabulary.scores) != len(vocabulary.tokens):
        raise InputError("the tokenizer lacks a score for each token. Convert the model again.")
    pieces = vocabulary.of_type(_NORMAL)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -vocabulary.scores[pieces[piece]])
        for cut in range(1, min(len(piece), 512))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    fallback = next(iter(vocabulary.of_type(_UNKNOWN)), None)
    backend = Tokenizer(models.BPE(vocabulary.ids(), merges, unk_token=fallback, fuse_unk=True, byte_fallback=True))
    prefixed = vocabulary.add_space_prefix is not False
    prefix, unprefix = ([normalizers.Prepend("▁")], [decoders.Strip(" ", left=1)]) if prefixed else ([], [])
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *unprefix])
    return backend, True


def gguf_tokenizer(file: GgufFile) -> Tokenizer | None:
    """The file's tokenizer, or None if it has none."""
    vocabulary = read_vocabulary(file)
    if vocabulary.model in ("none", "no_vocab"):
        return None
    from tokenizers import AddedToken, processors

    builders = {"gpt2": _byte_level, "llama": _sentencepiece}
    if vocabulary.model not in builders:
        raise unknown("tokenizer model", vocabulary.model, builders)
    backend, adds_bos = builders[vocabulary.model](vocabulary)
    controls = vocabulary.of_type(_CONTROL, _UNKNOWN)
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in controls])
    backend.add_tokens([AddedToken(token, normalized=False) for token in vocabulary.of_type(_USER_DEFINED)])
    numbers = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    named = {name: token for name, number in numbers.items() if (token := vocabulary.spelling(number)) is not None}
    before = ["bos_token"] if (adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token) else []
    after = ["eos_token"] if vocabulary.add_eos_token else []
    for name in before + after:
        if name not in named:
            raise InputError(f"{file.path} adds {name} to every text, but has no valid id for it")
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(name, numbers[name]) for name in before + after]
    )
    return Tokenizer(backend, vocabulary.template, named)
