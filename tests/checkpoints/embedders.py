"""Qwen3-Embedding, EmbeddingGemma, ModernBERT and Nomic, with the vectors of `sentence-transformers`."""

import shutil
from pathlib import Path
from typing import Any

import search
import torch
import vocabularies as words
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from tiny import LLAMA, SIZES, TEXTS, Json, create, edit, write
from tokenizers import processors
from transformers import AutoModel, AutoModelForCausalLM

GEMMA: Json = {
    **SIZES,
    "architectures": ["Gemma3TextModel"],
    "model_type": "gemma3_text",
    "_sliding_window_pattern": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0,
    "sliding_window": 16,
    "use_bidirectional_attention": True,
}
# The published config has the keys of the authors' own code beside those of `transformers`.
NOMIC: Json = {
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    "vocab_size": 544,
    "type_vocab_size": 2,
    **{"n_embd": 64, "n_head": 4, "n_inner": 96, "n_layer": 2, "n_positions": 8192},
    **{"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "max_trained_positions": 2048},
    **{"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": None},
    **dict.fromkeys(["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}


def add_pooling(folder: Path, flag: str, *later_modules: str, max_tokens: int = 200) -> None:
    search.list_modules(folder, "Pooling", *later_modules)
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode_mean_tokens": False,
        f"pooling_mode_{flag}": True,
    }
    search.write_module(folder / "1_Pooling", pooling)
    write(folder / "sentence_bert_config.json", {"max_seq_length": max_tokens, "do_lower_case": False})


def qwen3(folder: Path) -> Any:
    model = create(folder, search.QWEN3, AutoModel)
    end = ("<|endoftext|>", search.qwen_tokenizer(folder).convert_tokens_to_ids("<|endoftext|>"))
    adds_end = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=[end])
    search.set_post_processor(
        folder, processors.Sequence([processors.ByteLevel(trim_offsets=False), adds_end])
    )
    add_pooling(folder, "lasttoken", "Normalize")
    (folder / "sentence_bert_config.json").unlink()
    # The longest text takes more than one step.
    search.set_length(folder, 700)
    prompts = {
        "prompts": {"query": "Instruct: Find it.\nQuery:", "document": ""},
        "default_prompt_name": None,
    }
    write(folder / "config_sentence_transformers.json", prompts)
    return model


def llama_with_head(folder: Path) -> Any:
    model = create(folder, {**LLAMA, "max_position_embeddings": 1024}, AutoModelForCausalLM)
    words.llama2(folder)
    edit(folder / "tokenizer_config.json", pad_token="<unk>")
    add_pooling(folder, "mean_tokens", max_tokens=700)
    return model


def gemma(folder: Path) -> Any:
    model = create(folder, GEMMA, AutoModel)
    words.gemma(folder)
    ends = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    search.set_post_processor(folder, ends)
    edit(folder / "tokenizer_config.json", add_bos_token=True, add_eos_token=True)
    (folder / "chat_template.jinja").unlink()
    add_pooling(folder, "mean_tokens", "Dense", "Dense", "Normalize")
    identity = "torch.nn.modules.linear.Identity"
    for name, inputs, outputs in [("2_Dense", 64, 160), ("3_Dense", 160, 64)]:
        config = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": False,
            "activation_function": identity,
        }
        search.write_module(folder / name, config)
        save_file({"linear.weight": 0.12 * torch.randn(outputs, inputs)}, folder / name / "model.safetensors")
    return model


def modern_bert(folder: Path, config: Json = search.MODERN_BERT) -> Any:
    model = create(folder, config, AutoModel)
    search.modern_bert_tokenizer(folder)
    add_pooling(folder, "cls_token")
    return model


def modern_bert_saved_again(folder: Path) -> Any:
    """With SiLU, as in Granite's embedding models, and with the config as `transformers` 5 spells it."""
    model = modern_bert(folder, {**search.MODERN_BERT, "hidden_activation": "silu"})
    model.config.save_pretrained(folder)
    return model


def nomic(folder: Path) -> Any:
    model = create(folder, NOMIC, AutoModel)
    words.word_piece(folder, lower_case=True)
    add_pooling(folder, "mean_tokens")
    return model


# The maker of each case, and the modules that its LoRA changes.
CASES = {
    "qwen3": (qwen3, []),
    "qwen3-lora": (qwen3, ["q_proj", "down_proj"]),
    "llama-with-head": (llama_with_head, []),
    "gemma": (gemma, []),
    "modern-bert": (modern_bert, []),
    "modern-bert-silu-lora": (modern_bert_saved_again, ["Wqkv", "Wi", "Wo"]),
    "nomic": (nomic, []),
}


def make(root: Path) -> None:
    texts = [*TEXTS, "A long text goes on. " * 100]
    for name, (save, lora_targets) in CASES.items():
        case = root / name
        model = save(case / "model")
        write(case / "_spec.yaml", {"model": {"path": "./model"}})
        folder = (
            search.add_lora(case, model, "FEATURE_EXTRACTION", lora_targets)
            if lora_targets
            else case / "model"
        )
        vectors = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
        write(case / "expected.json", {"texts": texts, "vectors": vectors.tolist()})
        shutil.rmtree(case / "merged", ignore_errors=True)
