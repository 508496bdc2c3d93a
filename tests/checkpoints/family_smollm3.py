"""SmolLM3, with the keys of the published config. Its fourth layer has no rotary positions."""

from pathlib import Path

import llama_models.llama3.tokenizer as llama3
import vocabularies as words
from adapters import ALL, one, trained
from chat_tokenizer import CHAT_ML, chat_tokenizer
from families import YARN, of
from tiny import Json, create, finish

SMOLLM3: Json = of(
    "smollm3",
    architectures=["SmolLM3ForCausalLM"],
    num_hidden_layers=4,
    layer_types=["full_attention"] * 4,
    no_rope_layer_interval=4,
    no_rope_layers=[1, 1, 1, 0],
    max_window_layers=28,
    use_sliding_window=False,
    sliding_window=None,
    attention_bias=False,
    mlp_bias=False,
    pretraining_tp=2,
    rope_theta=5e6,
    tie_word_embeddings=True,
    # Its makers extend the context in this way. The layer without positions must not get YaRN's factor.
    rope_scaling={"type": "yarn", **YARN},
)


def tokenizer(case: Path) -> words.Encode:
    pattern = llama3.Tokenizer.pat_str
    return chat_tokenizer(case / "model", pattern, CHAT_ML, ["<|im_start|>"], eos="<|im_end|>")


def make(root: Path) -> None:
    case = root / "smollm3"
    finish(case, create(case / "model", SMOLLM3), tokenizer(case))

    case = root / "smollm3-lora"
    model = trained(create(case / "model", SMOLLM3), **ALL)
    model.save_pretrained(case / "adapter")
    finish(case, model, tokenizer(case), spec=one("./adapter"))
