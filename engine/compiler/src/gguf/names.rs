//! llama.cpp's usual names for tensors.

use enginery_model::{Description, NormPlace, Part, PooledHead, PooledPart, Role};

/// The name of the tensor that holds the role, unless its architecture has another.
pub fn standard_name(model: &Description, role: Role) -> String {
    let module = match role {
        Role::Embedding | Role::SoftPrompt => "token_embd".into(),
        Role::Positions => "position_embd".into(),
        Role::TokenTypes => "token_types".into(),
        Role::EmbeddingNorm | Role::EmbeddingNormBias => "token_embd_norm".into(),
        Role::FinalNorm | Role::FinalNormBias => "output_norm".into(),
        Role::PerLayerEmbedding => "per_layer_token_embd".into(),
        Role::PerLayerNorm => "per_layer_proj_norm".into(),
        Role::Head => "output".into(),
        Role::Pooled(part) => pooled_module_name(model, part).into(),
        Role::Weight { layer, part } | Role::Bias { layer, part } => {
            format!("blk.{layer}.{}", module_name(model, part))
        }
        Role::Expert { layer, part, .. } | Role::ExpertBias { layer, part, .. } => {
            format!("blk.{layer}.{}_exps", module_name(model, part))
        }
    };
    let suffix = match role.part() {
        Some(Part::DecayLog | Part::StateSkip) => "",
        Some(Part::SelectionBias | Part::StepBias) => ".bias",
        _ if role.is_bias() => ".bias",
        _ => ".weight",
    };
    module + suffix
}

fn pooled_module_name(model: &Description, part: PooledPart) -> &'static str {
    let is_projection = matches!(model.pooled_head(), Some(PooledHead::Projection { .. }));
    match part {
        PooledPart::Dense if is_projection => "dense_2",
        PooledPart::Output if is_projection => "dense_3",
        PooledPart::Dense | PooledPart::DenseBias => "cls",
        PooledPart::Norm => "cls.norm",
        PooledPart::Output | PooledPart::OutputBias => "cls.output",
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
