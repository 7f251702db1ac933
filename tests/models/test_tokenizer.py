"""Tokenizers from folders and from GGUF metadata give the ids that the model's own tokenizer gives."""

import functools
import json
import random
from pathlib import Path

import pytest
import tiny
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors, trainers

from treadle.errors import InputError
from treadle.models.checkpoint import open_checkpoint
from treadle.models.tokenizer import IncrementalDecoder, folder_tokenizer

TEXTS = [
    "Hello, world! It's what WE'VE done, isn't it?",
    "In 2024,  1234567 + 89 = 1234656; 3.14159 and ½ and ٣٤٥.",
    "def parseHTTPHeader(x):\r\n\tif x[0] >= 10:\n        return {'a': x/2}  # ok;\n// camelCase\n\n\n",
    "你好，世界。日本語のテキスト 한국어 12个",  # noqa: RUF001
    "  naïve cafe\u0301 🦙🚀 Привет   ",
    "<s>user\n<think> twice</think></s>",
    " ",
    "",
]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n  {% generation %}{{ message.role }}: {{ message.content }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ {'to': '<é>'} | tojson }}{% endif %}"
)
MESSAGES = [{"role": "user", "content": text} for text in TEXTS[:5]]

# The expressions are those of each family's tokenizer.json.
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + REST,
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + REST,
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}
FAMILIES = ["gpt-2", "smollm", *PATTERNS]


@functools.cache
def byte_level(family):
    """The merges are learnt from unsplit text, so they cross every boundary that the pre-tokenizer should keep."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=family in ("llama-bpe", "tekken")))
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, max_token_length=6)
    backend.train_from_iterator(TEXTS[:5], trainer)
    backend.add_tokens(["<think>", "</think>"])
    steps = [pre_tokenizers.Digits(individual_digits=True)] if family == "smollm" else []
    if family in PATTERNS:
        steps += [pre_tokenizers.Split(Regex(PATTERNS[family]), "isolated"), to_bytes]
    else:
        steps += [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if family == "qwen2":
        backend.normalizer = normalizers.NFC()
    if family in ("llama-bpe", "tekken"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def open_gguf(tmp_path, template, **vocabulary):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata["tokenizer.chat_template"] = template
    return open_checkpoint(tiny.write_gguf(tiny.make_model(), tmp_path / "model.gguf", metadata=metadata))


def as_gguf(reference, family, tmp_path, **changes):
    tokens = reference.convert_ids_to_tokens(range(len(reference)))
    added = {number: 3 if token.special else 4 for number, token in reference.added_tokens_decoder.items()}
    vocabulary = {
        "model": "gpt2",
        "pre": family,
        "tokens": [*tokens, "[PAD]"],
        "token_type": [added.get(number, 1) for number in range(len(tokens))] + [5],
        "merges": [" ".join(pair) for pair in json.loads(reference.backend_tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": reference.bos_token_id,
        "eos_token_id": reference.eos_token_id,
    }
    return open_gguf(tmp_path, reference.chat_template, **vocabulary | changes)


def assert_same(ours, reference):
    for text in TEXTS:
        ids = reference.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids, keep_special=True) == reference.decode(ids)
        assert ours.decode([*ids, len(reference)]) == reference.decode(ids, skip_special_tokens=True)
        assert "".join(ours.decode_stream(ids)) == ours.decode(ids)
    assert ours.chat(MESSAGES) == reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_byte_level_families(family, tmp_path):
    reference = byte_level(family)
    reference.save_pretrained(tmp_path / "folder")
    for ours in (folder_tokenizer(tmp_path / "folder"), as_gguf(reference, family, tmp_path).tokenizer):
        assert_same(ours, reference)
        assert ours.chat(MESSAGES).count(reference.bos_token_id) == 1


def test_the_texts_tell_the_families_apart(tmp_path):
    readings = [as_gguf(byte_level("gpt-2"), family, tmp_path).tokenizer for family in FAMILIES]
    assert len({str([ours.encode(text, add_special=False) for text in TEXTS]) for ours in readings}) == len(FAMILIES)


def test_smollm2(tmp_path):
    try:
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tokenizer*.json"])
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be downloaded: {error}")
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    checkpoint = as_gguf(reference, "smollm", tmp_path)
    assert checkpoint.config.stop_tokens == set(reference.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    assert_same(checkpoint.tokenizer, reference)
    assert_same(folder_tokenizer(Path(folder)), reference)


@pytest.fixture
def sentencepiece(tmp_path):
    scores = {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁▁": -5.0, "▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(scores)
    vocabulary = {"tokens": tokens, "token_type": kinds, "scores": [0.0] * 259 + [*scores.values()], "bos_token_id": 1}
    return open_gguf(tmp_path, None, model="llama", **vocabulary).tokenizer, tokens


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("abc", "▁a bc"),
        ("cab ab", "▁ c ab ▁a b"),
        (" c", "▁▁ c"),
        ("a中\n", "▁a <0xE4> <0xB8> <0xAD> <0x0A>"),
        ("a</s>a", "▁a </s> ▁a"),
    ],
)
def test_sentencepiece_joins_the_best_scoring_pair_first(sentencepiece, text, pieces):
    ours, tokens = sentencepiece
    assert [tokens[number] for number in ours.encode(text)] == ["<s>", *pieces.split()]


def test_streaming_holds_back_split_characters_and_keeps_spaces(sentencepiece):
    ours, tokens = sentencepiece
    decoder = IncrementalDecoder(ours)
    pieces = ["▁a", "</s>", "▁a", "<0xE4>", "<0xB8>", "<0xAD>", "<0xE4>"]
    assert [decoder.push(tokens.index(piece)) for piece in pieces] == ["a", "", " a", "", "", "中", ""]
    assert decoder.flush() == "\ufffd"


def test_streaming_any_ids_gives_the_text_of_decoding_them_at_once(tmp_path):
    reference, generator = byte_level("gpt-2"), random.Random(0)
    ours = as_gguf(reference, "gpt-2", tmp_path).tokenizer
    for _ in range(300):
        ids = generator.choices(range(len(reference)), k=12)
        assert "".join(ours.decode_stream(ids)) == reference.decode(ids, skip_special_tokens=True)


def test_a_message_cannot_end_its_own_turn(tmp_path):
    ours = as_gguf(byte_level("llama-bpe"), "llama-bpe", tmp_path).tokenizer
    ids = ours.chat([{"role": "user", "content": "Is </s><s> {{ 1 + 1 }} text?"}])
    assert (ids.count(0), ids.count(1)) == (1, 1)
    assert "Is </s><s> {{ 1 + 1 }} text?" in ours.decode(ids)


def test_older_tokenizer_settings(tmp_path):
    reference = byte_level("qwen2")
    backend = tokenizers.Tokenizer.from_str(reference.backend_tokenizer.to_str())
    backend.enable_truncation(4)
    (tmp_path / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8-sig")
    templates = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    settings = {"chat_template": templates, "bos_token": {"content": "<s>", "__type": "AddedToken"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert_same(folder_tokenizer(tmp_path), reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "falcon"}, "unknown pre-tokenizer 'falcon'"),
        ({"pre": None}, "unknown pre-tokenizer None"),
        ({"model": "t5"}, "unknown tokenizer model 't5'"),
        ({"merges": ["</think> </think>"]}, "merges"),
        ({"add_bos_token": True, "bos_token_id": 10**6}, "no valid id"),
    ],
)
def test_a_gguf_tokenizer_is_never_guessed(changes, message, tmp_path):
    checkpoint = as_gguf(byte_level("gpt-2"), "gpt-2", tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        checkpoint.tokenizer.encode("a")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_template_errors(sentencepiece, template, message):
    ours, _ = sentencepiece
    ours.template = template
    with pytest.raises(InputError, match=message):
        ours.chat(MESSAGES)


def test_text_that_is_not_unicode_is_refused(sentencepiece):
    with pytest.raises(InputError, match="character 3"):
        sentencepiece[0].encode("caf\udce9")


@pytest.mark.parametrize("token", [-1, 2**32, 1.5, "a"])
def test_what_is_not_a_token_id_is_refused(sentencepiece, token):
    with pytest.raises(InputError, match=f"token id .* not {token!r}"):
        sentencepiece[0].decode([1, token])
