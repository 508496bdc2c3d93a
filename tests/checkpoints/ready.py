"""GGUFs that llama.cpp's own Python package writes."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
import vocabularies as words
from families import of
from tiny import TEXTS, create, write
from transformers import AutoTokenizer

PROMPT = "The town stands"


def convert(model: Any, tokenizer: Any, path: Path, split: int = 0) -> None:
    name = model.config.model_type
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split)
    writer.add_context_length(512)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-6)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(words.TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], 2)
    for module, weight in model.state_dict().items():
        if "q_proj" in module or "k_proj" in module:
            weight = weight.view(-1, 2, 8, 64).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(module, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(root: Path) -> None:
    # Enginery does not compile OLMo.
    for family in ["olmo", "llama"]:
        case = root / family
        model = create(case / "original", of(family, vocab_size=501))
        encode, tokenizer = words.gpt2(case / "original"), AutoTokenizer.from_pretrained(case / "original")
        (case / "model/parts").mkdir(parents=True)
        convert(model, tokenizer, case / "model/whole.gguf")
        convert(model, tokenizer, case / "model/parts/split.gguf", split=-(-len(model.state_dict()) // 3))
        made = model.generate(torch.tensor([encode(PROMPT)]), max_new_tokens=16, do_sample=False)
        reply = tokenizer.decode(made[0, len(encode(PROMPT)) :])
        texts = [{"text": text, "ids": encode(text)} for text in TEXTS]
        write(case / "expected.json", {"prompt": PROMPT, "reply": reply, "texts": texts})
