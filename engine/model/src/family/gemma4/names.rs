//! What Gemma 4's checkpoints call their tensors.

use crate::family::{Locate, TensorLocation, gemma, llama};
use crate::{Description, Part, Role};

pub const NAMINGS: &[Locate] = &[locate, locate_separate_experts];

fn locate(model: &Description, role: Role) -> TensorLocation {
    if let Role::Weight { layer, part } = role
        && let Some(name) = name_in_layer(part)
    {
        return TensorLocation::named(model, role, format!("model.layers.{layer}.{name}"));
    }
    match role {
        Role::PerLayerEmbedding => TensorLocation::whole(model, role, "model.embed_tokens_per_layer"),
        Role::PerLayerNorm => TensorLocation::whole(model, role, "model.per_layer_projection_norm"),
        Role::Weight { layer, part: Part::EmbeddingProjection } => {
            let mut location = TensorLocation::whole(model, role, "model.per_layer_model_projection");
            location.first_row = layer * location.shape[0];
            location.shape[0] *= model.layers.len();
            location
        }
        Role::Expert { layer, .. } => {
            let name = |tensor| format!("model.layers.{layer}.experts.{tensor}");
            TensorLocation::stacked(model, role, name("gate_up_proj"), name("down_proj"))
        }
        // Unlike the earlier versions, this one stores the weights of its norms as they are.
        _ => TensorLocation { offset: 0.0, ..gemma::locate(model, role) },
    }
}

/// The names of the parts that Gemma 3 lacks.
fn name_in_layer(part: Part) -> Option<&'static str> {
    Some(match part {
        Part::LayerScale => "layer_scalar",
        Part::SharedGate => "mlp.gate_proj.weight",
        Part::SharedUp => "mlp.up_proj.weight",
        Part::SharedDown => "mlp.down_proj.weight",
        Part::PostSharedNorm => "post_feedforward_layernorm_1.weight",
        Part::RouterNorm => "router.scale",
        Part::Router => "router.proj.weight",
        Part::ExpertScales => "router.per_expert_scale",
        Part::ExpertsNorm => "pre_feedforward_layernorm_2.weight",
        Part::PostExpertsNorm => "post_feedforward_layernorm_2.weight",
        Part::PerLayerGate => "per_layer_input_gate.weight",
        Part::PerLayerOutput => "per_layer_projection.weight",
        Part::PostPerLayerNorm => "post_per_layer_input_norm.weight",
        _ => return None,
    })
}

/// Tools that quantize a checkpoint give each expert modules of its own.
fn locate_separate_experts(model: &Description, role: Role) -> TensorLocation {
    let Role::Expert { .. } = role else { return locate(model, role) };
    let location = llama::locate(model, role);
    TensorLocation { tensor: location.tensor.replace(".mlp.", "."), ..location }
}
