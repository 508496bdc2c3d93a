# The closest engine that fits in 250 MB, calibrated on text like that which it will see.
model: HuggingFaceTB/SmolLM2-360M-Instruct
quantization:
  weights: auto
  max_size: 250MB
  calibration: {file: ./support-notes.txt}
