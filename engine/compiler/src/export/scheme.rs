//! What an export quantizes, and how.

use enginery_model::Role;
use enginery_reference::NumberType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Format;
use crate::quantize::{Granularity, PlainQuant};
use crate::shard::TensorShard;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FloatType {
    Float32,
    Bfloat16,
    Float16,
}

/// What is quantized, and how.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheme {
    /// The type of everything that is not quantized.
    pub dtype: FloatType,
    /// How the layers' matrices are quantized. Routers never are.
    pub weights: Option<PlainQuant>,
    /// Whether the head is quantized like the layers' matrices.
    pub head: bool,
    /// Whether `weights` are a quantized checkpoint's own integers.
    pub as_stored: bool,
    pub activations: Option<ActivationScheme>,
    /// The type of the KV cache, whose scale comes from calibration.
    pub kv_cache: Option<NumberType>,
    /// Whether the experts stay in the checkpoint's own MXFP4. Nothing else is then quantized.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_mxfp4: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActivationScheme {
    pub numbers: NumberType,
    /// If false, one scale from calibration serves all tokens.
    pub per_token: bool,
}

impl FloatType {
    pub fn format(self) -> Format {
        match self {
            Self::Float32 => Format::F32,
            Self::Bfloat16 => Format::Bf16,
            Self::Float16 => Format::F16,
        }
    }
}

impl std::fmt::Display for FloatType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Scheme {
    pub fn unquantized(dtype: FloatType) -> Self {
        Self {
            dtype,
            weights: None,
            head: false,
            as_stored: false,
            activations: None,
            kv_cache: None,
            keeps_mxfp4: false,
        }
    }

    /// How the role is quantized, or `None` if it stays a float.
    pub fn quantization_for(&self, role: Role) -> Option<PlainQuant> {
        let is_layer_matrix = role.is_quantizable() && role.layer().is_some();
        let is_quantized_head = role == Role::Head && self.head;
        if is_layer_matrix || is_quantized_head { self.weights } else { None }
    }

    pub fn is_mxfp4(&self, role: Role) -> bool {
        self.keeps_mxfp4 && matches!(role, Role::Expert { .. })
    }

    pub fn has_static_scales(&self) -> bool {
        self.kv_cache.is_some() || self.activations.is_some_and(|activations| !activations.per_token)
    }

    /// The bytes that a share takes on a device.
    pub fn bytes(&self, share: &TensorShard) -> u64 {
        if self.is_mxfp4(share.role) {
            return Format::Mxfp4.bytes(share.weights()) as u64;
        }
        let float_bytes = self.dtype.format().bytes(1);
        let Some(plain) = self.quantization_for(share.role) else {
            return (float_bytes * share.weights()) as u64;
        };
        let columns = share.columns.len();
        let groups = share.rows.len() * columns.div_ceil(plain.group_size(columns));
        let zero_points = if plain.symmetric { 0 } else { groups };
        ((share.weights() + zero_points) * plain.bits() / 8 + float_bytes * groups) as u64
    }
}

/// Writes a summary such as `W4A16 in groups of 128`.
impl std::fmt::Display for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.keeps_mxfp4 {
            return write!(f, "{} with MXFP4 experts", self.dtype);
        }
        let Some(plain) = self.weights else { return write!(f, "{}", self.dtype) };
        match (plain.numbers, self.activations) {
            (NumberType::Fp8, _) => write!(f, "FP8"),
            (_, Some(_)) => write!(f, "W8A8"),
            (_, None) => write!(f, "W{}A{}", plain.bits(), self.dtype.format().bits()),
        }?;
        match plain.granularity {
            Granularity::Group(size) => write!(f, " in groups of {size}"),
            Granularity::Channel => write!(f, " per channel"),
            Granularity::Tensor | Granularity::Fused => write!(f, " per tensor"),
        }?;
        if !plain.symmetric {
            write!(f, " with zero points")?;
        }
        match self.activations {
            Some(ActivationScheme { per_token: true, .. }) => write!(f, ", activations per token"),
            Some(ActivationScheme { per_token: false, .. }) => write!(f, ", activations static"),
            None => Ok(()),
        }
    }
}
