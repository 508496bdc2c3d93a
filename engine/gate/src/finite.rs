//! The check `finite`: no output is NaN or infinite. If one is, the check says where it comes from.

use std::sync::Arc;

use enginery_model::Result;
use enginery_reference::Reference;
use enginery_runtime::Load;
use enginery_runtime::llama::{LlamaModel, first_overflow};

use crate::check::{Check, CheckName};
use crate::gate::Gate;

pub const BAD_CHECKPOINT_HINT: &str = "get it again, or go back to an earlier revision";

/// What the model outputs, for the wording of the check.
#[derive(Clone, Copy)]
pub enum OutputKind {
    Logits,
    Vectors,
    Scores,
}

impl OutputKind {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Logits => "logits",
            Self::Vectors => "vectors",
            Self::Scores => "scores",
        }
    }

    /// Names what each output belongs to.
    fn unit(self) -> &'static str {
        match self {
            Self::Logits => "positions",
            Self::Vectors => "texts",
            Self::Scores => "pairs",
        }
    }
}

/// Counts the outputs of one side, the engine or the reference, that are not finite.
#[derive(Default)]
pub struct NonFiniteOutputs<'a> {
    count: usize,
    first_window: Option<&'a [u32]>,
}

impl<'a> NonFiniteOutputs<'a> {
    pub fn add(&mut self, window: &'a [u32], count: usize) {
        self.count += count;
        if count > 0 && self.first_window.is_none() {
            self.first_window = Some(window);
        }
    }
}

/// Blames the checkpoint if the reference overflows, and otherwise the engine. It runs the first bad window again
/// to find the layer.
pub fn check(
    gate: &Gate,
    model: &Arc<LlamaModel>,
    in_reference: NonFiniteOutputs,
    in_engine: NonFiniteOutputs,
    kind: OutputKind,
) -> Result<Check> {
    if let Some(reference) = gate.reference()
        && let Some(ids) = in_reference.first_window
    {
        let origin = Reference::new(reference.weights).first_overflow(ids)?;
        let detail = describe_overflow("the checkpoint itself", kind, in_reference.count, Some(origin));
        return Ok(Check::failed(CheckName::Finite, detail, BAD_CHECKPOINT_HINT));
    }
    let Some(ids) = in_engine.first_window else {
        return Ok(Check::passed(CheckName::Finite, format!("all {} are finite", kind.noun())));
    };
    let load = Load { batch_size: 1, sequence_length: ids.len(), ..gate.setup.load };
    let origin = first_overflow(model, load, gate.setup.threads, ids)?;
    let hint = if gate.checkpoint.is_some() {
        // The hint names q4_1 because its kernels keep sums of activations in float16, where they can overflow.
        "its activations overflow; try `weights: bfloat16` with `kv_cache: float32`, or in place of q4_1 `quantization: int5`"
    } else {
        "its activations overflow; try `kv_cache: float32`, or another GGUF"
    };
    Ok(Check::failed(CheckName::Finite, describe_overflow("the engine", kind, in_engine.count, origin), hint))
}

fn describe_overflow(side: &str, kind: OutputKind, count: usize, origin: Option<String>) -> String {
    let mut detail = format!("{side} gives NaN or infinite {} at {count} {}", kind.noun(), kind.unit());
    if let Some(origin) = origin {
        detail += &format!(", first in {origin}");
    }
    detail
}
