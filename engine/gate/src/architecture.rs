//! Where a GGUF holds each role, and which of its keys must agree with the model.
//!
//! All this is stated here a second time, on purpose. If it were taken from the compiler, a mistake there would cancel
//! itself out.

use enginery_model::{Description, NormPlace, Part, PooledHead, PooledPart, Result, Role, SOFT_PROMPT_KEY};

use crate::engine_file::POSITION_EMBEDDING;
use crate::settings::SettingsComparison;

pub trait Architecture: Sync {
    /// Roles with the same name lie one below the other in that tensor, in the order of the forward pass.
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        standard_name(model, role)
    }

    /// If the file has the role's rows in another order, this gives each row's place there. A vector's values count as
    /// its rows.
    fn stored_rows(&self, model: &Description, role: Role) -> Option<RowMap> {
        rope_rows(model, role)
    }

    /// If the file has the columns of a matrix in another order, this gives each column's place there.
    fn stored_columns(&self, _model: &Description, _role: Role) -> Option<RowMap> {
        None
    }

    /// If the file has each run of this many of the role's rows as a transposed matrix, this gives their number.
    fn transposed_run(&self, _model: &Description, _role: Role) -> Option<usize> {
        None
    }

    /// Turns the file's values for a role that is never quantized back into the checkpoint's.
    fn restore(&self, _model: &Description, role: Role, values: &mut [f32]) {
        // The file has each head's rate of decay as a negative number, and the checkpoint its logarithm.
        if role.part() == Some(Part::DecayLog) {
            for value in values {
                *value = (-*value).ln();
            }
        }
    }

    /// Compares the keys that are peculiar to the architecture. The usual comparison leaves out each key that was
    /// compared here.
    fn compare_keys(&self, _model: &Description, _comparison: &mut SettingsComparison) -> Result<()> {
        Ok(())
    }
}

pub type RowMap = Box<dyn Fn(usize) -> usize>;

/// The checkpoint pairs the two halves of a head for rotation, and some GGUFs pair neighbours.
pub fn rope_rows(model: &Description, role: Role) -> Option<RowMap> {
    let is_rotated = matches!(role.part(), Some(Part::Query | Part::Key | Part::QueryNorm | Part::KeyNorm));
    if !is_rotated || !model.pairs_differ() {
        return None;
    }
    let head_size = model.layer(role.layer()?).attention()?.head_size;
    let half = head_size / 2;
    Some(Box::new(move |feature| {
        let index_in_head = feature % head_size;
        let head_start = feature - index_in_head;
        head_start + 2 * (index_in_head % half) + index_in_head / half
    }))
}

pub fn standard_name(model: &Description, role: Role) -> String {
    let suffix = match role.part() {
        Some(Part::DecayLog | Part::StateSkip) => "",
        Some(Part::SelectionBias | Part::StepBias) => ".bias",
        _ if role.is_bias() => ".bias",
        _ => ".weight",
    };
    match role.weight() {
        Role::Weight { layer, part } => format!("blk.{layer}.{}{suffix}", module_name(model, part)),
        Role::Expert { layer, part, .. } => format!("blk.{layer}.{}_exps{suffix}", module_name(model, part)),
        Role::Embedding => "token_embd.weight".into(),
        Role::Positions => POSITION_EMBEDDING.into(),
        Role::TokenTypes => "token_types.weight".into(),
        Role::SoftPrompt => SOFT_PROMPT_KEY.into(),
        Role::EmbeddingNorm => format!("token_embd_norm{suffix}"),
        Role::PerLayerEmbedding => "per_layer_token_embd.weight".into(),
        Role::PerLayerNorm => "per_layer_proj_norm.weight".into(),
        Role::FinalNorm => format!("output_norm{suffix}"),
        Role::Pooled(part) => format!("{}{suffix}", pooled_module_name(model, part)),
        _ => "output.weight".into(),
    }
}

fn pooled_module_name(model: &Description, part: PooledPart) -> &'static str {
    match (model.pooled_head(), part) {
        (Some(PooledHead::Projection { .. }), PooledPart::Dense) => "dense_2",
        (Some(PooledHead::Projection { .. }), _) => "dense_3",
        (_, PooledPart::Dense) => "cls",
        (_, PooledPart::Norm) => "cls.norm",
        _ => "cls.output",
    }
}

fn module_name(model: &Description, part: Part) -> &'static str {
    let is_post_norm = model.norm_place() == NormPlace::After;
    match part {
        Part::Query | Part::Key | Part::Value if model.gguf.fuses_attention => "attn_qkv",
        Part::Gate if model.gguf.fuses_gate => "ffn_up",
        Part::PostAttentionNorm if is_post_norm => "attn_output_norm",
        Part::PostFeedForwardNorm if is_post_norm => "layer_output_norm",

        Part::AttentionNorm => "attn_norm",
        Part::PostAttentionNorm => "post_attention_norm",
        Part::FeedForwardNorm => "ffn_norm",
        Part::PostFeedForwardNorm => "post_ffw_norm",
        Part::LayerScale => "layer_output_scale",

        Part::Query => "attn_q",
        Part::Key => "attn_k",
        Part::Value => "attn_v",
        Part::QueryNorm => "attn_q_norm",
        Part::KeyNorm => "attn_k_norm",
        Part::Sinks => "attn_sinks",
        Part::Output => "attn_output",

        Part::DeltaQuery | Part::DeltaKey | Part::DeltaValue => "attn_qkv",
        Part::AttentionGate => "attn_gate",
        Part::WriteStrength => "ssm_beta",
        Part::Step => "ssm_alpha",

        Part::Convolution => "ssm_conv1d",
        Part::StepBias => "ssm_dt",
        Part::DecayLog => "ssm_a",
        Part::StateNorm => "ssm_norm",
        Part::StateOutput => "ssm_out",

        Part::PredictionEmbeddingNorm => "nextn.enorm",
        Part::PredictionStateNorm => "nextn.hnorm",
        Part::PredictionInput => "nextn.eh_proj",
        Part::PredictionNorm => "nextn.shared_head_norm",

        Part::StateInput => "ssm_in",
        Part::StateSkip => "ssm_d",

        Part::QueryDown => "attn_q_a",
        Part::QueryLatentNorm => "attn_q_a_norm",
        Part::QueryUp => "attn_q_b",
        Part::KvDown | Part::RotaryKey => "attn_kv_a_mqa",
        Part::KvLatentNorm => "attn_kv_a_norm",
        Part::KeyUp => "attn_k_b",
        Part::ValueUp => "attn_v_b",

        Part::ShortConvInputGate | Part::ShortConvOutputGate | Part::ShortConvValues => "shortconv.in_proj",
        Part::ShortConvKernel => "shortconv.conv",
        Part::ShortConvOutput => "shortconv.out_proj",

        Part::Gate => "ffn_gate",
        Part::Up => "ffn_up",
        Part::Down => "ffn_down",

        Part::Router => "ffn_gate_inp",
        Part::SelectionBias => "exp_probs_b",
        Part::LatentDown => "ffn_latent_down",
        Part::LatentUp => "ffn_latent_up",
        Part::SharedGate => "ffn_gate_shexp",
        Part::SharedUp => "ffn_up_shexp",
        Part::SharedDown => "ffn_down_shexp",
        Part::SharedExpertGate => "ffn_gate_inp_shexp",

        Part::RouterNorm => "ffn_gate_inp",
        Part::ExpertScales => "ffn_down_exps",
        Part::ExpertsNorm => "pre_ffw_norm_2",
        Part::PostExpertsNorm => "post_ffw_norm_2",
        Part::PostSharedNorm => "post_ffw_norm_1",

        Part::EmbeddingProjection => "per_layer_model_proj",
        Part::PerLayerGate => "inp_gate",
        Part::PerLayerOutput => "proj",
        Part::PostPerLayerNorm => "post_norm",
    }
}
