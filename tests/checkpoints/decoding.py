"""What `generate` makes of a checkpoint's own settings. A reply stands as its log-probabilities."""

from pathlib import Path
from typing import Any

import torch
from families import FAMILIES, base
from generation import ENDS, PROMPT, logprobs
from tiny import Json, finish, write
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

LLAMA = FAMILIES["llama3"][0]
LENGTH = 24
SAMPLING: Json = {"do_sample": True, "temperature": 0.4, "top_k": 0}
CUTOFFS: list[Json] = [
    {"typical_p": 0.3, "top_k": 40},
    {"epsilon_cutoff": 0.02},
    {"eta_cutoff": 0.3},
    {"top_h": 0.3},
]


def generate(folder: Path, files: Json, prompt: list[int], length: int) -> Any:
    """`files` replace the model's, and `generation_config.json` is gone unless it is among them."""
    (folder / "generation_config.json").unlink(missing_ok=True)
    for name, contents in {"config.json": LLAMA, **files}.items():
        write(folder / name, contents)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def without_padding_rows(_: Any, scores: Any) -> Any:
        return scores.index_fill(1, torch.arange(len(tokenizer), scores.shape[1]), -torch.inf)

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").generate(
        input_ids=torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=length,
        tokenizer=tokenizer,
        logits_processor=LogitsProcessorList([without_padding_rows]),
        return_dict_in_generate=True,
        output_scores=True,
    )


def make(root: Path) -> None:
    case, folder = root / "llama3", root / "llama3/model"
    model, encode = base(case, "llama3")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def reply(files: Json, prompt: list[int]) -> list[int]:
        return list(generate(folder, files, prompt, LENGTH).sequences[0, len(prompt) :].tolist())

    def own_file(keys: Json) -> Json:
        return {"generation_config.json": keys}

    usual = reply({}, PROMPT)
    # A key's case is the key, the other settings that it needs to show, and the prompt.
    ends: Json = {"eos_token_id": [usual[3], tokenizer.eos_token_id]}
    rare_end: Json = {"eos_token_id": [ENDS[0], tokenizer.eos_token_id]}
    pairs = [tokenizer.decode(usual[at : at + 2]) for at in range(2, LENGTH - 2)]
    stop = next(text for text in pairs if text.isascii())
    copying: Json = {"sequence_bias": [[[PROMPT[-1], PROMPT[3]], 30.0], [PROMPT[3:5], 30.0]]}
    bonuses = [[[token, 7], 9.0 + token] for token in range(8, 400)]
    cases: list[tuple[Json, Json, list[int]]] = [
        ({"suppress_tokens": [usual[2], 9999]}, {}, PROMPT),
        ({"begin_suppress_tokens": [usual[0], usual[4]]}, {}, PROMPT),
        ({"bad_words_ids": [usual[4:6], [7, usual[1]]]}, {}, PROMPT),
        ({"sequence_bias": [[[PROMPT[-1], 7], 20.0], [[8], 1.5]]}, {"repetition_penalty": 1.3}, PROMPT),
        ({"min_new_tokens": 4}, ends, PROMPT),
        ({"min_length": len(PROMPT) + 9}, ends, PROMPT),
        ({"min_new_tokens": 3}, {**ends, "min_length": 99}, PROMPT),
        ({"forced_bos_token_id": 5}, {"begin_suppress_tokens": [usual[0]]}, PROMPT[:1]),
        ({"forced_eos_token_id": ENDS[0]}, rare_end, PROMPT),
        ({"exponential_decay_length_penalty": [3, 1.5]}, rare_end, PROMPT),
        ({"encoder_repetition_penalty": 2.0}, {}, PROMPT),
        ({"encoder_no_repeat_ngram_size": 2}, copying, PROMPT),
        ({"stop_strings": ["never said", stop]}, {}, PROMPT),
        ({"renormalize_logits": True}, {"num_beams": 3, "sequence_bias": bonuses}, PROMPT),
    ]
    replies = []
    for keys, others, prompt in cases:
        files = own_file({**others, **keys})
        tokens = reply(files, prompt)
        assert tokens != reply(own_file(others), prompt), keys
        replies.append({"files": files, "prompt": prompt, "logprobs": logprobs(model, prompt, tokens)})
    in_config = {"config.json": {**LLAMA, "repetition_penalty": 1.5, "suppress_tokens": [usual[2]]}}
    for files in [in_config, {**in_config, **own_file({})}]:
        tokens = reply(files, PROMPT)
        replies.append({"files": files, "prompt": PROMPT, "logprobs": logprobs(model, PROMPT, tokens)})

    draws = []
    for keys in CUTOFFS:
        files = own_file({**SAMPLING, **keys})
        shares = generate(folder, files, PROMPT, 1).scores[0][0].softmax(-1)
        kept = shares.nonzero().flatten().tolist()
        assert 1 < len(kept) < 40, (keys, len(kept))
        outcomes = [(logprobs(model, PROMPT, [token])[0], float(shares[token])) for token in kept]
        draws.append({"files": files, "prompt": PROMPT, "shares": outcomes})
    (folder / "generation_config.json").unlink()
    finish(case, model, encode, tokens=24, replies=replies, draws=draws, length=LENGTH)
