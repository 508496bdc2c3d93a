# `memory` is what a runtime sees of one device, and `count` how many an instance has.

t4: {hardware: cuda, memory: 15GiB, bfloat16: false}
v100-16gb: {hardware: cuda, memory: 16GiB, bfloat16: false}
v100-32gb: {hardware: cuda, memory: 32GiB, bfloat16: false}
a10: {hardware: cuda, memory: 22GiB}
a10g: {hardware: cuda, memory: 22GiB}
a40: {hardware: cuda, memory: 45GiB}
a100-40gb: {hardware: cuda, memory: 40GiB}
a100-80gb: {hardware: cuda, memory: 80GiB}
l4: {hardware: cuda, memory: 22GiB, fp8: true}
l40s: {hardware: cuda, memory: 45GiB, fp8: true}
h100: {hardware: cuda, memory: 79GiB, fp8: true}
h100-80gb: {hardware: cuda, memory: 79GiB, fp8: true}
h200: {hardware: cuda, memory: 140GiB, fp8: true}
b200: {hardware: cuda, memory: 178GiB, fp8: true}
rtx-3090: {hardware: cuda, memory: 24GiB}
rtx-4090: {hardware: cuda, memory: 24GiB, fp8: true}
rtx-5090: {hardware: cuda, memory: 31GiB, fp8: true}

g4dn.xlarge: {hardware: cuda, memory: 15GiB, bfloat16: false, count: 1}
g4dn.12xlarge: {hardware: cuda, memory: 15GiB, bfloat16: false, count: 4}
g5.xlarge: {hardware: cuda, memory: 22GiB, count: 1}
g5.12xlarge: {hardware: cuda, memory: 22GiB, count: 4}
g5.48xlarge: {hardware: cuda, memory: 22GiB, count: 8}
g6.xlarge: {hardware: cuda, memory: 22GiB, fp8: true, count: 1}
g6.12xlarge: {hardware: cuda, memory: 22GiB, fp8: true, count: 4}
g6e.xlarge: {hardware: cuda, memory: 45GiB, fp8: true, count: 1}
g6e.12xlarge: {hardware: cuda, memory: 45GiB, fp8: true, count: 4}
p4d.24xlarge: {hardware: cuda, memory: 40GiB, count: 8}
p4de.24xlarge: {hardware: cuda, memory: 80GiB, count: 8}
p5.48xlarge: {hardware: cuda, memory: 79GiB, fp8: true, count: 8}

mi210: {hardware: rocm, memory: 64GiB}
mi300x: {hardware: rocm, memory: 192GiB, fp8: true}

ascend-910a: {hardware: ascend, memory: 32GiB, bfloat16: false}
ascend-910b: {hardware: ascend, memory: 64GiB}
ascend-910b-32gb: {hardware: ascend, memory: 32GiB}
atlas-800t-a2: {hardware: ascend, memory: 64GiB, count: 8}

# A device is one NeuronCore.
inf2.xlarge: {hardware: neuron, memory: 16GiB, count: 2, family: inf2}
inf2.8xlarge: {hardware: neuron, memory: 16GiB, count: 2, family: inf2}
inf2.24xlarge: {hardware: neuron, memory: 16GiB, count: 12, family: inf2}
inf2.48xlarge: {hardware: neuron, memory: 16GiB, count: 24, family: inf2}
trn1.2xlarge: {hardware: neuron, memory: 16GiB, count: 2, family: trn1}
trn1.32xlarge: {hardware: neuron, memory: 16GiB, count: 32, family: trn1}
trn1n.32xlarge: {hardware: neuron, memory: 16GiB, count: 32, family: trn1n}
trn2.48xlarge: {hardware: neuron, memory: 24GiB, count: 64, family: trn2}
