//! The writers for the other runtimes. Each maps a [`Split`] onto its format's names and packing.

mod config;
mod file;
mod hugging_face;
pub mod megatron;
mod pickle;
mod source;
mod tensor;
mod tensorrt;

use std::collections::HashMap;

use enginery_model::{Description, Part, Role};
use enginery_reference::Numbers;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::file::{File, write};
pub use self::source::Source;
use crate::Format;
use crate::quantize::{Form, Plain, Span};
use crate::shard::{Share, Split, Units};

/// All that shapes the weights' files, beside the checkpoint and the calibration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub writer: Writer,
    pub scheme: Scheme,
    /// Of one rank where the runtime splits the model as it loads it.
    pub split: Split,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Writer {
    HuggingFace(Packing),
    TensorRt { weight_only_plugin: bool },
    Megatron { grouped_gemm: bool, transformer_engine: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Packing {
    CompressedTensors,
    Awq,
    Gptq,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Float {
    Float32,
    Bfloat16,
    Float16,
}

/// What is quantized, and how.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheme {
    /// Of all that is not quantized.
    pub dtype: Float,
    /// The layers' matrices, but the routers.
    pub weights: Option<Plain>,
    /// Whether the head is quantized like them.
    pub head: bool,
    /// Whether `weights` are a quantized checkpoint's own integers.
    pub as_stored: bool,
    pub activations: Option<Activations>,
    /// With a scale from calibration.
    pub kv_cache: Option<Numbers>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activations {
    pub numbers: Numbers,
    /// Otherwise one scale from calibration serves all tokens.
    pub per_token: bool,
}

impl Float {
    pub fn format(self) -> Format {
        match self {
            Self::Float32 => Format::F32,
            Self::Bfloat16 => Format::Bf16,
            Self::Float16 => Format::F16,
        }
    }
}

impl std::fmt::Display for Float {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Scheme {
    pub fn floats(dtype: Float) -> Self {
        Self { dtype, weights: None, head: false, as_stored: false, activations: None, kv_cache: None }
    }

    pub fn form(&self, role: Role) -> Option<Plain> {
        let is_layers = !role.is_vector() && role.part().is_some_and(|part| part != Part::Router);
        self.weights.filter(|_| is_layers || (role == Role::Head && self.head))
    }

    pub fn has_static_scales(&self) -> bool {
        self.kv_cache.is_some() || self.activations.is_some_and(|activations| !activations.per_token)
    }

    /// What a share takes on a device.
    pub fn bytes(&self, share: &Share) -> u64 {
        let float = self.dtype.format().bytes(1);
        let bytes = self.form(share.role).map_or(float * share.weights(), |plain| {
            let groups = share.rows.len() * share.columns.len().div_ceil(plain.group(share.columns.len()));
            let zeros = if plain.symmetric { 0 } else { groups };
            (share.weights() + zeros) * plain.bits() / 8 + float * groups
        });
        bytes as u64
    }
}

/// Such as `W4A16 in groups of 128`.
impl std::fmt::Display for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(plain) = self.weights else { return write!(f, "{}", self.dtype) };
        match (plain.numbers, self.activations) {
            (Numbers::Fp8, _) => write!(f, "FP8"),
            (_, Some(_)) => write!(f, "W8A8"),
            (_, None) => write!(f, "W{}A{}", plain.bits(), self.dtype.format().bits()),
        }?;
        match plain.span {
            Span::Group(size) => write!(f, " in groups of {size}"),
            Span::Channel => write!(f, " per channel"),
            Span::Tensor | Span::Fused => write!(f, " per tensor"),
        }?;
        if !plain.symmetric {
            write!(f, " with zero points")?;
        }
        let scales = |all: Activations| if all.per_token { "per token" } else { "static" };
        self.activations.into_iter().try_for_each(|all| write!(f, ", activations {}", scales(all)))
    }
}

impl Artifact {
    /// TensorRT-LLM's own form of such weights depends on the GPU, so it gets floats, and rounds them itself.
    pub fn is_rounded_at_load(&self) -> bool {
        self.writer == (Writer::TensorRt { weight_only_plugin: true })
            && self.scheme.activations.is_none()
            && self.scheme.weights.is_some_and(|plain| plain.span == Span::Channel)
    }

    /// What a calibration is to round.
    pub fn forms(&self, model: &Description) -> HashMap<Role, Form> {
        let rounded = model.roles().filter(|_| !self.scheme.as_stored && !self.is_rounded_at_load());
        let form = |role| Some((role, Form { format: Format::F32, plain: Some(self.scheme.form(role)?) }));
        rounded.filter_map(form).collect()
    }

    pub fn units(&self) -> Units {
        let Some(plain) = self.scheme.weights else { return Units::ANY };
        let least = match (self.writer, self.scheme.activations) {
            (Writer::TensorRt { .. }, None) => 64,
            (Writer::TensorRt { .. }, Some(_)) => 16,
            // Fields that fill a word.
            (_, None) => 8,
            (_, Some(_)) => 1,
        };
        Units { rows: least, columns: plain.group(least).max(least) }
    }

    /// Why the format cannot hold this model.
    pub fn misfit(&self, model: &Description) -> Option<String> {
        match self.writer {
            Writer::HuggingFace(_) => hugging_face::misfit(self, model),
            Writer::TensorRt { .. } => tensorrt::misfit(self, model),
            Writer::Megatron { .. } => megatron::misfit(model),
        }
    }

    /// The weights' files and `config.json`. `config` is the checkpoint's, with its overrides. Reads no weight.
    pub fn files(&self, model: &Description, config: &Map<String, Value>) -> Vec<File> {
        let config = config::portable(config, model, self);
        match self.writer {
            Writer::HuggingFace(packing) => hugging_face::files(self, packing, model, config),
            Writer::TensorRt { .. } => tensorrt::files(self, model),
            Writer::Megatron { .. } => megatron::files(self, model, config),
        }
    }
}

/// For a format that knows only these.
fn other_family(model: &Description, families: &[&str]) -> Option<String> {
    let all = families.join(", ");
    (!families.contains(&model.family))
        .then(|| format!("it takes {all}, but this is a {} model", model.family))
}
