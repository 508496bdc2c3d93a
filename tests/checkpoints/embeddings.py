"""Embedding models, with the vectors that `sentence-transformers` gives."""

import shutil
from pathlib import Path

import vocabularies as words
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import SIZES, TEXTS, Json, create, write
from transformers import AutoModel

BERT: Json = {**SIZES, "model_type": "bert", "pad_token_id": 0, "num_key_value_heads": 4}
ROBERTA: Json = {
    **BERT,
    "model_type": "xlm-roberta",
    "pad_token_id": 1,
    "type_vocab_size": 1,
    "max_position_embeddings": 514,
}
# The config, the pooling, and whether vectors are normalized.
CASES = {
    "bert-mean": (BERT, "mean", True),
    "bert-cased-cls": (BERT, "cls", False),
    "bert-max-with-prompt": (BERT, "max", True),
    "roberta-mean": (ROBERTA, "mean", False),
    "roberta-sentencepiece": (ROBERTA, "cls", True),
}


def make(root: Path) -> None:
    for name, (config, pooling, normalizes) in CASES.items():
        case = root / name
        create(case / "plain", config, AutoModel)
        if config is BERT:
            words.word_piece(case / "plain", lower_case="cased" not in name)
        else:
            words.unigram(case / "plain")
        steps = [modules.Transformer(str(case / "plain"), max_seq_length=200), modules.Pooling(64, pooling)]
        prompts = (
            {"prompts": {"query": "query: "}, "default_prompt_name": "query"} if "prompt" in name else {}
        )
        model = SentenceTransformer(
            modules=steps + [modules.Normalize()] * normalizes, device="cpu", **prompts
        )
        model.save(str(case / "model"), create_model_card=False)
        if "sentencepiece" in name:
            (case / "model/tokenizer.json").unlink()
            shutil.copy(case / "plain/sentencepiece.bpe.model", case / "model")
        texts = [*TEXTS, "A long text goes on. " * 100]
        write(case / "_spec.yaml", {"model": "./model"})
        write(case / "expected.json", {"texts": texts, "vectors": model.encode(texts).tolist()})
