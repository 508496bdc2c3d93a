"""Small tokenizers, trained on the gate's text. A function saves one and gives its encoder."""

import base64
import functools
import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_models.llama3.tokenizer as llama3
import llama_models.llama4.tokenizer as llama4
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tiny import write
from tokenizers import Regex, decoders, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

Encode = Callable[[str], list[int]]

LINES = [
    line
    for path in sorted((Path(__file__).parents[2] / "engine/gate/text").iterdir())
    for line in path.read_text().splitlines(keepends=True)
]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
BLOOM_SPLIT = r" ?[^(\s|[.,!?…。，、।۔،])]+"


def saved(folder: Path, tokenizer: Any, template: str | None = TEMPLATE) -> Encode:
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return lambda text: list(tokenizer(text)["input_ids"])


def split(pattern: str, inverted: bool = False) -> Any:
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(pattern), "removed" if inverted else "isolated", inverted)
    return pre_tokenizers.Sequence([words, bytes_only])


@functools.cache
def byte_level(pattern: str = llama3.Tokenizer.pat_str) -> Any:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = split(pattern), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(LINES, trainer)
    return tokenizer


def of_class(kind: Any) -> Callable[[Path], Encode]:
    """With the normalizer and the splitting that `transformers` gives this class."""

    def save(folder: Path) -> Encode:
        model = json.loads(byte_level().to_str())["model"]
        return saved(folder, kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]]))

    return save


def of_split(pattern: str, inverted: bool = False) -> Callable[[Path], Encode]:
    def save(folder: Path) -> Encode:
        tokenizer = tokenizers.Tokenizer.from_str(byte_level(pattern).to_str())
        tokenizer.pre_tokenizer = split(pattern, inverted)
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
        return saved(folder, fast)

    return save


gpt2, qwen = of_class(transformers.GPT2Tokenizer), of_class(transformers.Qwen2Tokenizer)
plain, bloom = of_split(llama3.Tokenizer.pat_str), of_split(BLOOM_SPLIT)
phi4, phi4_mini = of_split(llama3.Tokenizer.pat_str, True), of_split(llama4.Tokenizer.O200K_PATTERN, True)
tekken = of_split(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def trained(**settings: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=520,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


def sentence_piece(folder: Path, adds_space: bool = True) -> Encode:
    """Llama 2's kind, as `tokenizer.model` alone."""
    model = trained(
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
    )
    (folder / "tokenizer.model").write_bytes(model)
    return lambda text: list(
        sentencepiece.SentencePieceProcessor(model_proto=model).encode(text, add_bos=True)
    )


def llama2(folder: Path) -> Encode:
    encode = sentence_piece(folder)
    saved(folder, transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True))
    return encode


def gemma(folder: Path) -> Encode:
    sentence_piece(folder, adds_space=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return saved(folder, transformers.GemmaTokenizer.from_pretrained(folder, **names))


def chatglm3(folder: Path) -> Encode:
    """Its code starts a text with `[gMASK]` and `sop`, the second and the fourth token after the pieces."""
    encode = sentence_piece(folder)
    added = {str(id): {"content": name, "special": True} for id, name in [(521, "[gMASK]"), (523, "sop")]}
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    config = {"tokenizer_class": "ChatGLMTokenizer", "added_tokens_decoder": added, "chat_template": template}
    write(folder / "tokenizer_config.json", config)
    return lambda text: [521, 523, *encode(text)[1:]]


def glm4(folder: Path) -> Encode:
    letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {
        bytes(letters[letter] for letter in token): rank for token, rank in byte_level().get_vocab().items()
    }
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in sorted(ranks.items())]
    (folder / "tokenizer.model").write_text("".join(lines))
    names = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>"]
    added = {str(500 + index): {"content": name, "special": True} for index, name in enumerate(names)}
    config = {"tokenizer_class": "ChatGLM4Tokenizer", "added_tokens_decoder": added, "eos_token": names[0]}
    write(folder / "tokenizer_config.json", config)
    encoding = tiktoken.Encoding(
        "", pat_str=llama3.Tokenizer.pat_str, mergeable_ranks=ranks, special_tokens={}
    )
    return lambda text: [502, 504, *encoding.encode(text)]


def real_llama3(folder: Path) -> Encode:
    shutil.copy(Path(llama3.__file__).with_name("tokenizer.model"), folder)
    return lambda text: list(llama3.Tokenizer.get_instance().encode(text, bos=True, eos=False))


def word_piece(folder: Path, lower_case: bool) -> Encode:
    words = {word for line in LINES for word in line.split() if word.isalpha() and word.isascii()}
    letters = sorted({letter for letter in "".join(LINES) if ord(letter) < 0x250 and not letter.isspace()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    tokens += sorted(words - set(tokens))[::5][: 520 - len(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return saved(folder, transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lower_case), None)


def unigram(folder: Path) -> Encode:
    (folder / "sentencepiece.bpe.model").write_bytes(trained(model_type="unigram", character_coverage=0.99))
    return saved(folder, transformers.XLMRobertaTokenizer.from_pretrained(folder), None)
