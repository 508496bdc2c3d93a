//! What a recipe and a report say of an engine for another runtime.

use enginery_compiler::export::Artifact;
use enginery_compiler::shard::Split;
use enginery_reference::Numbers;
use enginery_runtime::{Generation, KvCache, Load};
use enginery_spec::{Options, Runtime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::placement::Family;
use crate::versions::Versions;

/// The part of a recipe that is for another runtime.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
// RENAME: ExportRecipe
pub struct Export {
    pub runtime: Runtime,
    /// The layout and the quantization of the files.
    pub artifact: Artifact,
    pub launch: LaunchOptions,
    /// The versions of the vendor's tool, if it has compiled the files.
    pub tool: Option<Versions>,
}

/// The settings that go into the commands, and that the weights do not depend on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchOptions {
    pub split: Split,
    pub batch_size: usize,
    pub sequence_length: usize,
    pub options: Options,
    /// The kind of instance that AWS's Neuron compiler targets.
    pub family: Option<Family>,
    pub defaults: Generation,
    /// Whether the runtime keeps a KV cache.
    pub use_cache: bool,
    pub flash_attention: bool,
}

/// What a plan and a report say about an export.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
// RENAME: ExportSummary
pub struct Exported {
    /// How the weights and the activations are quantized.
    pub form: String,
    /// The versions of the vendor's tool on this host.
    pub tool: Option<Versions>,
    /// Whether the tool has a server, which runs the gate's prompts and then the release.
    pub served: bool,
    /// The scripts in the engine's folder that are left to run, in order.
    pub left: Vec<String>,
}

impl Export {
    /// Checks the numbers of an export that comes from elsewhere.
    pub fn is_in_range(&self) -> bool {
        let LaunchOptions { split, batch_size, sequence_length, .. } = &self.launch;
        !self.runtime.is_embedded()
            && split.is_in_range()
            && self.artifact.split.is_in_range()
            && (1..=Load::MAX_BATCH_SIZE).contains(batch_size)
            && (2..=Load::MAX_CELLS).contains(sequence_length)
    }

    /// Returns the batch size, the sequence length and the KV cache that the export is served with.
    // RENAME: load_settings
    pub fn load(&self) -> Load {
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
    // RENAME: bits_for_limits
    pub fn bits(&self) -> u32 {
        let scheme = self.artifact.scheme;
        match (scheme.weights, scheme.activations.map(|activations| activations.numbers)) {
            (_, Some(Numbers::Fp8)) => 6,
            (_, Some(_)) => 5,
            (Some(weights), None) => weights.bits() as u32,
            (None, None) => scheme.dtype.format().bits(),
        }
    }
}
