//! Finds faults in the header of a ready GGUF. llama.cpp would abort on some of them, and compute nonsense with the rest.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use enginery_model::{Problem, Summary};
use serde_json::Value;

use super::ready::PrebuiltGguf;

const HINT: &str = "the GGUF is damaged or was converted wrongly; get it again, or choose another";
const SCALING_TYPES: [&str; 4] = ["none", "linear", "yarn", "longrope"];
/// Each range is far wider than what published models have. Zero often stands for "none".
const RANGES: [(&str, RangeInclusive<f64>); 12] = [
    ("attention.layer_norm_rms_epsilon", 0.0..=0.1),
    ("attention.layer_norm_epsilon", 0.0..=0.1),
    ("rope.freq_base", 0.0..=1e15),
    ("rope.freq_base_swa", 0.0..=1e15),
    ("rope.scaling.factor", 0.0..=1e6),
    ("rope.scaling.attn_factor", 0.01..=100.0),
    ("attention.scale", 0.0..=1e3),
    ("attn_logit_softcapping", 0.0..=1e6),
    ("final_logit_softcapping", 0.0..=1e6),
    ("embedding_scale", 0.0..=1e6),
    ("residual_scale", 0.0..=1e6),
    ("logit_scale", 0.0..=1e6),
];

impl PrebuiltGguf<'_> {
    /// `file` names the GGUF in the error.
    pub fn check_header(&self, file: &str, model: &Summary) -> Result<(), Problem> {
        match self.tensor_fault().or_else(|| self.setting_fault(model)) {
            Some(fault) => Err(Problem::new(format!("{file}: {fault}"), HINT)),
            None => Ok(()),
        }
    }

    /// Finds two tensors with one name, or a tensor whose data does not start after that of the one before. A partial
    /// overlap is left to ggml, which requires each tensor to start where the one before ends.
    fn tensor_fault(&self) -> Option<String> {
        let mut names = BTreeSet::new();
        for part in &self.0 {
            if let Some(second) = part.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
                return Some(format!("it has two tensors named `{:.100}`", second.name));
            }
            for pair in part.tensors.windows(2) {
                if pair[0].weight_count() > 0 && pair[1].offset <= pair[0].offset {
                    let (first, second) = (&pair[0].name, &pair[1].name);
                    return Some(format!(
                        "the data of `{second:.100}` does not follow that of `{first:.100}`"
                    ));
                }
            }
        }
        None
    }

    fn setting_fault(&self, model: &Summary) -> Option<String> {
        let value = |name: &str| {
            let name = format!("{}.{name}", model.family);
            self.0[0].keys.iter().find(|key| key.name == name).map(|key| &key.value)
        };
        let fault = |name: &str, cause: String| Some(format!("`{}.{name}` {cause}", model.family));
        for (name, range) in RANGES {
            match value(name) {
                Some(Value::Null) => return fault(name, "is NaN or infinite".into()),
                Some(actual) if actual.as_f64().is_some_and(|number| !range.contains(&number)) => {
                    return fault(
                        name,
                        format!("is {actual}, not from {} to {}", range.start(), range.end()),
                    );
                }
                _ => {}
            }
        }
        if let Some(kind) = value("rope.scaling.type").and_then(Value::as_str)
            && !SCALING_TYPES.contains(&kind)
        {
            return fault(
                "rope.scaling.type",
                format!("is {kind:.100}, not one of {}", SCALING_TYPES.join(", ")),
            );
        }
        // A size that is listed for each layer is left to the runtime.
        let size = |name: &str| value(name).and_then(Value::as_u64).filter(|size| *size > 0);
        if let (Some(heads), Some(kv_heads)) = (size("attention.head_count"), size("attention.head_count_kv"))
            && !heads.is_multiple_of(kv_heads)
        {
            return fault(
                "attention.head_count_kv",
                format!("is {kv_heads}, which does not divide {heads} heads"),
            );
        }
        if let (Some(_), Some(features)) = (size("attention.head_count"), size("rope.dimension_count"))
            && features > model.head_size as u64
        {
            return fault(
                "rope.dimension_count",
                format!("is {features}, but a head has {}", model.head_size),
            );
        }
        if let (Some(count), Some(used)) =
            (size("expert_count"), value("expert_used_count").and_then(Value::as_u64))
            && !(1..=count).contains(&used)
        {
            return fault("expert_used_count", format!("is {used}, not from 1 to {count}"));
        }
        None
    }
}
