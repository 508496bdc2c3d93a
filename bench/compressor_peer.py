"""Quantizes with llmcompressor to four bits in symmetric groups, and saves the weights as floats."""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import fake_quantize
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.awq import AWQModifier
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

method, checkpoint, text, out = sys.argv[1:]
# Its AWQ pins memory for copies to a GPU, which fails where there is none.
torch.Tensor.pin_memory = lambda tensor: tensor
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
# On a processor without bfloat16 instructions, float32 is its fastest type.
model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
ids = tokenizer(Path(text).read_text())["input_ids"]
windows = [ids[first : first + 512] for first in range(0, 8192, 512)]
modifier = {"gptq": GPTQModifier, "awq": AWQModifier}[method]
# It needs groups that divide a row, so the rows of 576 get finer ones than Enginery's.
sizes = {"re:.*down_proj$": 128, "re:.*(q|k|v|o|gate|up)_proj$": 64}
schemes = {
    f"group_{size}": {
        "targets": [target],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": size},
    }
    for target, size in sizes.items()
}
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * 512] * 16}),
    recipe=modifier(config_groups=schemes, ignore=["lm_head"]),
    max_seq_length=512,
    num_calibration_samples=16,
)
weights = {}
for name, module in model.named_modules():
    if hasattr(module, "weight_scale"):
        form, zeros = module.quantization_scheme.weights, getattr(module, "weight_zero_point", None)
        groups = getattr(module, "weight_g_idx", None)
        weights[f"{name}.weight"] = fake_quantize(module.weight, module.weight_scale, zeros, form, groups)
plain = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
plain.load_state_dict({name: weights.get(name, model.state_dict()[name]) for name in plain.state_dict()})
plain.save_pretrained(out)
tokenizer.save_pretrained(out)
