"""What the groups `embedders` and `rerankers` share: the published configs and tokenizers, in tiny sizes."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import transformers
import vocabularies as words
from peft import LoraConfig, get_peft_model
from tiny import SIZES, Json, edit, randomize, write
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

QWEN3: Json = {
    **SIZES,
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
}
MODERN_BERT: Json = {
    "architectures": ["ModernBertModel"],
    "model_type": "modernbert",
    "vocab_size": 544,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160000.0,
    "local_attention": 16,
    "local_rope_theta": 1000.0,
    "hidden_activation": "gelu",
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "norm_eps": 1e-5,
    "layer_norm_eps": 1e-5,
    "position_embedding_type": "absolute",
    "classifier_pooling": "mean",
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"]),
}


def list_modules(folder: Path, *classes: str) -> None:
    """Writes `modules.json` as older versions of `sentence-transformers` did."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, path in enumerate(classes, 1):
        name = path.rpartition(".")[2]
        package = "sentence_transformers" + ("" if "." in path else ".models")
        modules.append(
            {"idx": index, "name": str(index), "path": f"{index}_{name}", "type": f"{package}.{path}"}
        )
    write(folder / "modules.json", modules)


def write_module(folder: Path, config: Json) -> None:
    folder.mkdir()
    write(folder / "config.json", config)


def set_post_processor(folder: Path, processor: Any) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processor
    tokenizer.save(str(folder / "tokenizer.json"))


def qwen_tokenizer(folder: Path, template: str = words.TEMPLATE) -> Any:
    words.qwen(folder)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ["<think>", "</think>"]])
    words.saved(folder, tokenizer, template)
    return tokenizer


def modern_bert_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(words.LINES, trainer)
    tokenizer.add_tokens([AddedToken(" " * length, normalized=True) for length in range(24, 1, -1)])
    tokenizer.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[PAD]", AddedToken("[MASK]", lstrip=True)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(name, tokenizer.token_to_id(name)) for name in ["[CLS]", "[SEP]"]],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{name}_token": f"[{name.upper()}]" for name in ["unk", "cls", "sep", "pad", "mask"]}
    inputs = ["input_ids", "attention_mask"]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **names}
    write(folder / "tokenizer_config.json", config)


def set_length(folder: Path, tokens: int) -> None:
    edit(folder / "tokenizer_config.json", model_max_length=tokens)


def add_lora(case: Path, model: Any, task: str, targets: list[str]) -> Path:
    """Saves an adapter for the case's model, and returns a copy of that model with the adapter merged in."""
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, task_type=task, target_modules=targets))
    randomize(randomize(tuned, "lora_"), "modules_to_save").save_pretrained(case / "adapter")
    write(case / "_spec.yaml", {"model": {"path": "./model", "lora": [{"path": "./adapter"}]}})
    merged = case / "merged"
    shutil.copytree(case / "model", merged)
    config = json.loads((merged / "config.json").read_text())
    tuned.merge_and_unload().save_pretrained(merged)
    write(merged / "config.json", config)
    return merged
