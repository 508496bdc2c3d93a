//! What a recipe and a report say of an engine for another runtime.

use enginery_compiler::export::ExportLayout;
use enginery_compiler::shard::Split;
use enginery_reference::NumberType;
use enginery_runtime::{Generation, KvCache, Load};
use enginery_spec::{Runtime, RuntimeOptions};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::placement::NeuronFamily;
use crate::versions::ToolVersions;

/// The part of a recipe that is for another runtime.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExportRecipe {
    pub runtime: Runtime,
    /// The layout and the quantization of the files.
    pub artifact: ExportLayout,
    pub launch: LaunchOptions,
    /// The versions of the vendor's tool, if it has compiled the files.
    pub tool: Option<ToolVersions>,
}

/// The settings that go into the commands, and that the weights do not depend on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchOptions {
    pub split: Split,
    pub batch_size: usize,
    pub sequence_length: usize,
    pub options: RuntimeOptions,
    /// The kind of instance that AWS's Neuron compiler targets.
    pub family: Option<NeuronFamily>,
    pub defaults: Generation,
    /// Whether the runtime keeps a KV cache.
    pub use_cache: bool,
    pub flash_attention: bool,
}

/// What a plan and a report say about an export.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExportSummary {
    /// How the weights and the activations are quantized.
    pub form: String,
    /// The versions of the vendor's tool on this host.
    pub tool: Option<ToolVersions>,
    /// Whether the tool has a server, which runs the gate's prompts and then the release.
    pub served: bool,
    /// The scripts in the engine's folder that are left to run, in order.
    pub left: Vec<String>,
}

impl ExportRecipe {
    /// Checks the numbers of an export that comes from elsewhere.
    pub fn is_in_range(&self) -> bool {
        let LaunchOptions { split, batch_size, sequence_length, .. } = &self.launch;
        Runtime::EXPORTED.contains(&self.runtime)
            && split.is_in_range()
            && self.artifact.split.is_in_range()
            && (1..=Load::MAX_BATCH_SIZE).contains(batch_size)
            && (2..=Load::MAX_CELLS).contains(sequence_length)
    }

    /// Returns the batch size, the sequence length and the KV cache that the export is served with.
    pub fn load_settings(&self) -> Load {
        // These enums are different types, but spell their variants as `KvCache` does.
        let kv_cache_name = match self.artifact.scheme.kv_cache {
            Some(numbers) => json!(numbers),
            None => json!(self.artifact.scheme.dtype),
        };
        let kv_cache = serde_json::from_value(kv_cache_name).unwrap_or(KvCache::Float16);
        Load::new(self.launch.batch_size, self.launch.sequence_length, kv_cache)
    }

    /// Returns the bits per weight whose default limits suit the export. Rounding activations costs more than rounding
    /// weights does, so it counts as fewer than eight bits.
    pub fn bits_for_limits(&self) -> u32 {
        let scheme = self.artifact.scheme;
        match (scheme.weights, scheme.activations.map(|activations| activations.numbers)) {
            (_, Some(NumberType::Fp8)) => 6,
            (_, Some(_)) => 5,
            (Some(weights), None) => weights.bits() as u32,
            (None, None) => scheme.dtype.format().bits(),
        }
    }
}
