//! What a recipe and a report say of an engine for another runtime.

pub mod commands;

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
pub struct Export {
    pub runtime: Runtime,
    pub artifact: Artifact,
    pub launch: LaunchOptions,
    /// Of the tool that has had the files.
    pub tool: Option<Versions>,
}

/// What the commands say, and the weights do not depend on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchOptions {
    pub split: Split,
    pub batch_size: usize,
    pub sequence_length: usize,
    pub options: Options,
    pub family: Option<Family>,
    pub defaults: Generation,
    pub use_cache: bool,
    pub flash_attention: bool,
}

/// What a plan and a report tell of an export.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Exported {
    /// How the weights and the activations are quantized.
    pub form: String,
    /// Of the vendor's tool on this host.
    pub tool: Option<Versions>,
    /// Whether that has a server, which runs the gate's prompts and then the release.
    pub served: bool,
    /// The scripts in the engine's folder that are left to run, in order.
    pub left: Vec<String>,
}

impl Export {
    /// For one that comes from elsewhere.
    pub fn is_sound(&self) -> bool {
        let LaunchOptions { split, batch_size, sequence_length, .. } = &self.launch;
        !self.runtime.is_embedded()
            && split.is_in_range()
            && self.artifact.split.is_in_range()
            && (1..=Load::MAX_BATCH_SIZE).contains(batch_size)
            && (2..=Load::MAX_CELLS).contains(sequence_length)
    }
}

impl Export {
    pub fn load(&self) -> Load {
        let kv_cache = match self.artifact.scheme.kv_cache {
            Some(numbers) => json!(numbers),
            None => json!(self.artifact.scheme.dtype),
        };
        Load::new(
            self.launch.batch_size,
            self.launch.sequence_length,
            serde_json::from_value(kv_cache).unwrap_or(KvCache::Float16),
        )
    }

    /// The bits whose default limits suit it. Rounding activations costs more than rounding weights does.
    pub fn bits(&self) -> u32 {
        let scheme = self.artifact.scheme;
        match (scheme.weights, scheme.activations.map(|own| own.numbers)) {
            (_, Some(Numbers::Fp8)) => 6,
            (_, Some(_)) => 5,
            (Some(plain), None) => plain.bits() as u32,
            (None, None) => scheme.dtype.format().bits(),
        }
    }
}
