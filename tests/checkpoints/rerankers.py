"""Rerankers, with the scores that `sentence-transformers` gives."""

import shutil
from pathlib import Path
from typing import Any

import search
import vocabularies as words
from sentence_transformers import CrossEncoder
from tiny import SIZES, TEXTS, Json, create, write
from transformers import AutoModelForSequenceClassification

IDENTITY = "torch.nn.modules.linear.Identity"
ONE_LABEL: Json = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
BERT: Json = {
    **SIZES,
    **ONE_LABEL,
    "architectures": ["BertForSequenceClassification"],
    "model_type": "bert",
    "pad_token_id": 0,
    "sbert_ce_default_activation_function": IDENTITY,
}
ROBERTA: Json = {
    **SIZES,
    **ONE_LABEL,
    "architectures": ["XLMRobertaForSequenceClassification"],
    "model_type": "xlm-roberta",
    "pad_token_id": 1,
    "type_vocab_size": 1,
    "max_position_embeddings": 514,
}
MODERN_BERT: Json = {
    **search.MODERN_BERT,
    **ONE_LABEL,
    "architectures": ["ModernBertForSequenceClassification"],
}
TEMPLATE = (
    "{%- macro of(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{%- endmacro -%}<|im_start|>system\nRate it.<|im_end|>\n<|im_start|>user\nTask: {{ of('system') }}\n"
    "Q: {{ of('query') }}\nD: {{ of('document') }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)
# The room beside the special tokens is odd, so one of two long texts keeps a token more than the other.
MAX_TOKENS = 160
LONG = "A long text goes on. "
QUERIES = ["Where does the town stand?", LONG * 30]
DOCUMENTS = [*TEXTS, "", " The town stands by a river. ", LONG * 8, LONG * 20, LONG * 100]
SPELLED = ["a [SEP] b [CLS]", "[MASK][PAD] c [SEP]"]


def bert(folder: Path) -> Any:
    model = create(folder, BERT, AutoModelForSequenceClassification)
    words.word_piece(folder, lower_case=True)
    search.set_length(folder, MAX_TOKENS)
    return model


def bert_saved_again(folder: Path) -> Any:
    """As today's `sentence-transformers` saves it, with a prompt."""
    plain = folder.with_name("plain")
    model = bert(plain)
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    CrossEncoder(str(plain), device="cpu", **prompts).save(str(folder), create_model_card=False)
    shutil.rmtree(plain)
    return model


def roberta(folder: Path) -> Any:
    model = create(folder, ROBERTA, AutoModelForSequenceClassification)
    words.unigram(folder)
    search.set_length(folder, MAX_TOKENS + 1)
    return model


def modern_bert(folder: Path) -> Any:
    model = create(folder, MODERN_BERT, AutoModelForSequenceClassification)
    search.modern_bert_tokenizer(folder)
    search.set_length(folder, MAX_TOKENS)
    return model


def qwen3(folder: Path, is_tied: bool = True) -> Any:
    model = create(folder, {**search.QWEN3, "tie_word_embeddings": is_tied})
    search.qwen_tokenizer(folder, TEMPLATE)
    # The longest pair takes more than one step.
    search.set_length(folder, 600)
    search.list_modules(folder, "cross_encoder.modules.logit_score.LogitScore")
    search.write_module(folder / "1_LogitScore", {"true_token_id": 321, "false_token_id": 123})
    logits = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": logits, "message": {**logits, "format": "flat"}},
        "module_output_name": "causal_logits",
    }
    write(folder / "sentence_bert_config.json", transformer)
    prompts = {"prompts": {"query": "Find what answers it."}, "default_prompt_name": "query"}
    settings = {"model_type": "CrossEncoder", "activation_fn": IDENTITY, **prompts}
    write(folder / "config_sentence_transformers.json", settings)
    return model


# The maker of each case, and the task and the modules of its LoRA.
CASES: dict[str, tuple[Any, Any]] = {
    "bert": (bert, None),
    "bert-prompt-lora": (bert_saved_again, ("SEQ_CLS", ["query", "dense"])),
    "roberta": (roberta, None),
    "modern-bert": (modern_bert, None),
    "qwen3": (qwen3, None),
    "qwen3-untied-lora": (lambda folder: qwen3(folder, is_tied=False), ("CAUSAL_LM", ["v_proj", "lm_head"])),
}


def make(root: Path) -> None:
    for name, (save, lora) in CASES.items():
        case = root / name
        model = save(case / "model")
        write(case / "_spec.yaml", {"model": {"path": "./model"}})
        folder = search.add_lora(case, model, *lora) if lora else case / "model"
        ranker = CrossEncoder(str(folder), device="cpu")
        requests = []
        for query in QUERIES:
            scores = ranker.predict([(query, document) for document in DOCUMENTS], batch_size=1)
            requests.append({"query": query, "documents": DOCUMENTS, "scores": scores.tolist()})
        # These tokenizers have the spellings only as added tokens, which this option leaves out.
        if "bert" in name.split("-"):
            ranker = CrossEncoder(str(folder), device="cpu", processor_kwargs={"split_special_tokens": True})
            scores = ranker.predict([(SPELLED[0], document) for document in SPELLED], batch_size=1)
            requests.append({"query": SPELLED[0], "documents": SPELLED, "scores": scores.tolist()})
        write(case / "expected.json", {"requests": requests})
        shutil.rmtree(case / "merged", ignore_errors=True)
