//! Llama's attention, a mixture of experts, and four constant scales.

use super::{Family, Place, llama};
use crate::config::{Config, MAX_COUNT};
use crate::{Description, Experts, Part, Role, Scales};

pub const FAMILY: Family = Family { model_type: "granitemoe", describe, locate };

fn describe(config: &mut Config) -> Description {
    Description {
        family: FAMILY.model_type,
        gguf_architecture: "granitemoe",
        experts: Some(Experts {
            count: config.size("num_local_experts", Some(8), MAX_COUNT),
            used: config.size("num_experts_per_tok", Some(2), MAX_COUNT),
        }),
        feed_forward_bias: false,
        scales: Scales {
            embedding: Some(config.number("embedding_multiplier", 1.0)),
            attention: Some(config.number("attention_multiplier", 1.0)),
            residual: Some(config.number("residual_multiplier", 1.0)),
            logits: Some(config.number("logits_scaling", 1.0)),
        },
        ..llama::describe(config)
    }
}

fn locate(model: &Description, role: Role) -> Place {
    let name = |layer, module| format!("model.layers.{layer}.block_sparse_moe.{module}.weight");
    match (role, model.experts) {
        (Role::Weight { layer, part: Part::Router }, _) => {
            Place::whole(name(layer, "router.layer"), model, role)
        }
        (Role::Expert { layer, part, expert }, Some(experts)) => {
            let (rows, columns) = model.shape(role);
            // Each expert's gate rows are followed by its up rows.
            let (module, height, skip) = match part {
                Part::Gate => ("input_linear", 2 * rows, 0),
                Part::Up => ("input_linear", 2 * rows, rows),
                _ => ("output_linear", rows, 0),
            };
            let shape = vec![experts.count, height, columns];
            Place { tensor: name(layer, module), shape, first_row: expert * height + skip }
        }
        _ => llama::locate(model, role),
    }
}
