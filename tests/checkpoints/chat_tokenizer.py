"""A byte-level tokenizer with a chat model's special tokens."""

from pathlib import Path

import tokenizers
import transformers
import vocabularies as words

CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_tokenizer(
    folder: Path, pattern: str, template: str, markers: list[str], eos: str, bos: str | None = None
) -> words.Encode:
    """Saves one that splits text by `pattern`. A plain prompt starts with `bos`, if that is given."""
    tokenizer = tokenizers.Tokenizer.from_str(words.byte_level(pattern).to_str())
    tokenizer.add_special_tokens([*markers, eos])
    if bos:
        tokenizer.add_special_tokens([bos])
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos, eos_token=eos)
    return words.saved(folder, fast, template)
