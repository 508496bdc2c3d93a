//! The keys under `target` and `parallelism`. The doc comments are the help text that editors show.
//!
//! Users' databases hold digests of these types' JSON. A new key must therefore be left out of the JSON while it is unset.

use std::fmt;

use enginery_compiler::export::{FloatType, Packing};
use enginery_compiler::shard::Axis;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Target {
    /// The kind of device. Default: auto, which is that of `device`, or the best that the runtime finds here.
    pub hardware: Option<Hardware>,
    /// What runs the engine. Default: embedded, the built-in llama.cpp; mindspeed on ascend; optimum-neuron on neuron.
    pub runtime: Option<Runtime>,
    /// How many requests are decoded together. Default: 4.
    #[schemars(range(min = 1, max = 256))]
    pub batch_size: Option<usize>,
    /// The most tokens of prompt plus reply. Default: 4096, or the model's positions if fewer.
    #[schemars(range(min = 32, max = 67_108_864))]
    pub sequence_length: Option<usize>,
    /// The most memory of each device, such as `8GiB`: weights, KV cache and buffers. `weights: auto` fills it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
    /// Keeps as many layers' experts in main memory as the GPU has no room for; all, if its memory is unknown. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_experts: bool,
    /// A device or an instance type to plan for, such as `a100-80gb` or `inf2.xlarge`. `enginery devices` lists them.
    #[schemars(length(min = 1, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// The versions of the runtime's tool that are accepted, such as `">=2.16"` or `"1.2"`.
    #[schemars(length(min = 1, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sdk: Option<String>,
    /// For the other runtimes, the type of what stays unquantized. Default: the checkpoint's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<FloatType>,
    /// Settings that only some runtimes have.
    #[serde(default, skip_serializing_if = "RuntimeOptions::is_empty")]
    pub options: RuntimeOptions,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hardware {
    Auto,
    #[default]
    Cpu,
    Cuda,
    Metal,
    Vulkan,
    Rocm,
    Ascend,
    Neuron,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    #[default]
    Embedded,
    Vllm,
    TensorrtLlm,
    Mindspeed,
    OptimumNeuron,
}

/// Who runs an engine. Code that depends on this matches on it without a wildcard, so that a new kind cannot be taken
/// for one of these.
#[derive(Debug, Clone, Copy)]
pub enum RuntimeKind {
    /// Enginery serves a GGUF itself.
    Embedded,
    /// Enginery writes files for a vendor's runtime.
    Export,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RuntimeOptions {
    /// How many files are written at once, and how many ranks trtllm-build compiles at once. Default: one for each thread; one.
    #[schemars(range(min = 1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers: Option<usize>,
    /// Whether a head that equals the embedding stays one tensor with it. Default: true where the runtime can do that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_head: Option<bool>,
    /// vllm: how quantized weights are packed. Default: compressed-tensors, or as the checkpoint has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packing: Option<Packing>,
    /// tensorrt-llm: splits the embedding over the tensor ranks, along this axis. Default: each has all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parallel_embedding: Option<Axis>,
    /// tensorrt-llm: whether the gate and the up projection are fused into one matrix product. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fused_mlp: Option<bool>,
    /// tensorrt-llm: `false` runs int8 weights on TensorRT's own kernels. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_only_plugin: Option<bool>,
    /// tensorrt-llm: the most beams of a request. Default: 1.
    #[schemars(range(min = 1, max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_beams: Option<usize>,
    /// tensorrt-llm: the most tokens of a prompt. Default: all but one of `sequence_length`.
    #[schemars(range(min = 1, max = 67_108_864))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_input_length: Option<usize>,
    /// tensorrt-llm: the most soft prompt vectors that requests can bring.
    #[schemars(range(min = 1, max = 1_048_576))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_table_size: Option<usize>,
    /// tensorrt-llm: builds for StreamingLLM, with attention sinks and shifted positions. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub streaming: Option<bool>,
    /// mindspeed: the positions, from 0, of no-op layers that make the pipeline stages equal.
    #[schemars(length(max = 256), inner(range(max = 1024)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub noop_layers: Vec<usize>,
    /// mindspeed: each rank's part of the vocabulary is padded to a multiple of this. Default: 1.
    #[schemars(range(min = 1, max = 4096))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vocabulary_multiple: Option<usize>,
    /// mindspeed: whether a rank's experts are one tensor, for grouped GEMM. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grouped_gemm: Option<bool>,
    /// mindspeed: whether the layers are those of Transformer Engine. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transformer_engine: Option<bool>,
    /// mindspeed: what its inference script does. Default: greedy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<MindspeedTask>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MindspeedTask {
    Greedy,
    DoSample,
    BeamSearch,
    BeamSearchWithSampling,
    Chat,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Parallelism {
    /// How many replicas serve the engine. They share the machine's threads. Default: 1.
    #[schemars(range(min = 1, max = 64))]
    pub data: Option<usize>,
    /// Over how many devices each matrix is split. Default: 1.
    #[schemars(range(min = 1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor: Option<usize>,
    /// Into how many stages the layers are split. Default: 1, or as many as `layers_per_stage` lists.
    #[schemars(range(min = 1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline: Option<usize>,
    /// Into how many shares the experts are split. Default: 1, which splits each expert like any matrix.
    #[schemars(range(min = 1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert: Option<usize>,
    /// How many chunks of layers each stage holds in an interleaved pipeline. Default: 1.
    #[schemars(range(min = 1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_pipeline: Option<usize>,
    /// The layers of each stage, such as `[7, 8, 8, 9]`. Default: as even as can be.
    #[schemars(length(max = 256), inner(range(min = 1, max = 512)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers_per_stage: Vec<usize>,
    /// `auto` takes the fewest devices on which the engine fits. `parallelism: auto` is short for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Auto>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Auto {
    Auto,
}

impl Target {
    /// Returns `device` as the device catalog spells it.
    pub fn device_key(&self) -> Option<String> {
        self.device.as_ref().map(|name| name.trim().to_lowercase())
    }

    /// Returns the runtime that the spec names, or else the default for its hardware.
    pub fn runtime(&self) -> Runtime {
        if let Some(runtime) = self.runtime {
            return runtime;
        }
        match self.hardware {
            Some(Hardware::Ascend) => Runtime::Mindspeed,
            Some(Hardware::Neuron) => Runtime::OptimumNeuron,
            _ => Runtime::Embedded,
        }
    }
}

impl RuntimeOptions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Parallelism {
    /// Returns the keys that split the engine over devices. A key that is unset or 1 splits nothing.
    pub fn splitting_keys(&self) -> Vec<&'static str> {
        let values = json!(self);
        let keys = ["tensor", "pipeline", "expert", "virtual_pipeline", "layers_per_stage", "layout"];
        keys.into_iter().filter(|key| values.get(key).is_some_and(|value| value != 1)).collect()
    }
}

impl Runtime {
    /// The runtimes that get an exported engine, which are all but the embedded one.
    pub const EXPORTED: [Self; 4] = [Self::Vllm, Self::TensorrtLlm, Self::Mindspeed, Self::OptimumNeuron];

    pub fn kind(self) -> RuntimeKind {
        match self {
            Self::Embedded => RuntimeKind::Embedded,
            Self::Vllm | Self::TensorrtLlm | Self::Mindspeed | Self::OptimumNeuron => RuntimeKind::Export,
        }
    }

    pub fn supported_hardware(self) -> &'static [Hardware] {
        use Hardware::*;
        match self {
            Self::Embedded => &[Cpu, Cuda, Metal, Vulkan, Rocm],
            Self::Vllm => &[Cpu, Cuda, Rocm, Ascend, Neuron],
            Self::TensorrtLlm => &[Cuda],
            Self::Mindspeed => &[Ascend],
            Self::OptimumNeuron => &[Neuron],
        }
    }
}

impl Hardware {
    /// Lists the runtimes that run on this hardware for a hint, as in "embedded or vllm".
    pub fn runtime_choices(self) -> String {
        let mut names = Vec::new();
        for runtime in [Runtime::Embedded].into_iter().chain(Runtime::EXPORTED) {
            if runtime.supported_hardware().contains(&self) {
                names.push(runtime.to_string());
            }
        }
        names.join(" or ")
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(json!(self).as_str().unwrap_or_default())
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(json!(self).as_str().unwrap_or_default())
    }
}
