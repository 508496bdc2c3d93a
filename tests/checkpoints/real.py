"""Packs a real model with AutoAWQ's packer, without calibration. Arguments: its folder, and a new one."""

import shutil
import sys
from pathlib import Path

from quantized import awq, packed
from safetensors.torch import load_file, save_file
from tiny import edit

source, target = map(Path, sys.argv[1:])
shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
plain = {name: weight.float() for name, weight in load_file(source / "model.safetensors").items()}
tensors = {name: t.half() if t.is_floating_point() else t for name, t in packed(plain, awq).items()}
save_file(tensors, target / "model.safetensors")
edit(target / "config.json", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 32})
