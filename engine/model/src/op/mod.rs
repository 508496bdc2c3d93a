//! The operations that a model's layers are made of. Each has a file here, and one of the same name in the reference.

mod attention;
mod delta_net;
mod latent_attention;
mod mamba2;
mod mlp;
mod moe;
mod parallel_moe;
mod per_layer_input;
mod short_conv;
mod spec;

use serde::Serialize;

pub use self::attention::{Attention, QueryTemperature};
pub use self::delta_net::{DeltaNet, ValueHeadOrder};
pub use self::latent_attention::LatentAttention;
pub use self::mamba2::Mamba2;
pub use self::mlp::{Activation, Mlp, MlpParts};
pub use self::moe::{ExpertGroups, Moe, Routing, Scoring, SharedExpert};
pub use self::parallel_moe::ParallelMoe;
pub use self::per_layer_input::PerLayerInput;
pub use self::short_conv::ShortConv;
pub use self::spec::{HeadSharing, InnerFold, OpSpec, SequenceState, TensorSpec};

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Attention(Attention),
    DeltaNet(DeltaNet),
    Mamba2(Mamba2),
    LatentAttention(LatentAttention),
    Mlp(Mlp),
    Moe(Moe),
    ParallelMoe(ParallelMoe),
    PerLayerInput(PerLayerInput),
    ShortConv(ShortConv),
}

impl Op {
    pub fn spec(&self) -> &dyn OpSpec {
        match self {
            Self::Attention(op) => op,
            Self::DeltaNet(op) => op,
            Self::Mamba2(op) => op,
            Self::LatentAttention(op) => op,
            Self::Mlp(op) => op,
            Self::Moe(op) => op,
            Self::ParallelMoe(op) => op,
            Self::PerLayerInput(op) => op,
            Self::ShortConv(op) => op,
        }
    }
}
