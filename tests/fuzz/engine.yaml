# The engine that the fuzzed requests go to.
extends: ../_spec.yaml
model: {chat_template: ./engine.jinja}
target: {sequence_length: 128}
validate: {skip: [generation, top1, speed]}
