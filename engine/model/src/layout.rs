//! Matches a config with the tensors on offer. Needs no weights.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::config::Config;
use crate::family::{self, Family, Place};
use crate::header::Stored;
use crate::{Description, Header, Problem, Role};

/// A wrong width is wrong in every layer; a few examples say as much.
const EXAMPLES: usize = 3;

pub struct Layout {
    pub description: Description,
    family: Family,
    /// Each tensor, with the index of its header.
    tensors: BTreeMap<String, (usize, Stored)>,
}

impl Layout {
    pub fn new(config: Map<String, Value>, headers: &[Header]) -> Result<Self, Vec<Problem>> {
        let (family, description, mut problems) = describe(config)?;
        let mut tensors = BTreeMap::new();
        for (index, header) in headers.iter().enumerate() {
            for (name, stored) in &header.tensors {
                if let Some((other, _)) = tensors.insert(name.clone(), (index, stored.clone())) {
                    let cause = format!("the tensor `{name}` is also in {}", headers[other].file);
                    problems.push(Problem::malformed(&header.file, cause));
                }
            }
        }
        let mut layout = Self { description, family, tensors };
        if problems.is_empty() {
            // A stored head wins over tying, as in transformers: where the two are equal, nothing changes.
            layout.description.tied_head &= !layout.tensors.contains_key(&layout.place(Role::Head).tensor);
            problems = layout.check_tensors();
        }
        if problems.is_empty() { Ok(layout) } else { Err(problems) }
    }

    pub(crate) fn place(&self, role: Role) -> Place {
        (self.family.locate)(&self.description, role)
    }

    pub(crate) fn stored(&self, tensor: &str) -> Option<&(usize, Stored)> {
        self.tensors.get(tensor)
    }

    fn check_tensors(&self) -> Vec<Problem> {
        let (mut missing, mut misshapen, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        let mut used = BTreeSet::new();
        for Place { tensor, shape, .. } in self.description.roles().map(|role| self.place(role)) {
            if !used.insert(tensor.clone()) {
                continue;
            }
            match self.stored(&tensor) {
                None => missing.push(format!("`{tensor}`")),
                Some((_, stored)) if stored.shape != shape => {
                    misshapen.push(format!("`{tensor}` is {:?}, not {shape:?}", stored.shape));
                }
                Some((_, stored)) if !matches!(stored.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) => {
                    unreadable.push(format!("`{tensor}` is {:?}", stored.dtype));
                }
                Some(_) => {}
            }
        }
        // Old checkpoints store rotary frequencies, which follow from the config.
        let unused = self.tensors.keys().filter(|name| !used.contains(*name) && !name.ends_with(".inv_freq"));
        let unused = unused.map(|name| format!("`{name}`")).collect();
        let mismatch = "check that config.json belongs to these weights";
        [
            (missing, "the checkpoint lacks tensors", "check that no shard is missing; without `lm_head.weight`, config.json needs `tie_word_embeddings: true`"),
            (misshapen, "tensors do not have the shape that config.json gives", mismatch),
            (unreadable, "tensors are not float32, float16 or bfloat16", "name an unquantized checkpoint"),
            (unused, "the checkpoint has tensors that the architecture would not use", mismatch),
        ]
        .into_iter()
        .filter(|(found, ..)| !found.is_empty())
        .map(|(found, what, hint)| Problem::new(format!("{what}: {}", examples(&found)), hint))
        .collect()
    }
}

impl Description {
    /// For an engine, which has a config but no checkpoint.
    pub fn of_config(config: Map<String, Value>) -> Result<Self, Vec<Problem>> {
        let (_, description, problems) = describe(config)?;
        if problems.is_empty() { Ok(description) } else { Err(problems) }
    }
}

fn describe(config: Map<String, Value>) -> Result<(Family, Description, Vec<Problem>), Vec<Problem>> {
    let mut config = Config::new(config);
    let family = family::of(&config).map_err(|problem| vec![problem])?;
    let description = (family.describe)(&mut config);
    check_sizes(&description, &mut config);
    if config.get("quantization_config").is_some() {
        config.refuse("the checkpoint is already quantized", "name the unquantized original as the model");
    }
    Ok((family, description, config.problems))
}

fn examples(found: &[String]) -> String {
    match found.split_at(found.len().min(EXAMPLES)) {
        (shown, []) => shown.join(", "),
        (shown, rest) => format!("{}, and {} more", shown.join(", "), rest.len()),
    }
}

fn check_sizes(model: &Description, config: &mut Config) {
    let hint = "correct config.json";
    if !model.heads.is_multiple_of(model.kv_heads) {
        config.refuse(format!("{} heads do not divide into {} KV heads", model.heads, model.kv_heads), hint);
    }
    if !model.head_size.is_multiple_of(2) {
        config.refuse(format!("rotary positions need an even head size, not {}", model.head_size), hint);
    }
    if let Some(experts) = model.experts.filter(|experts| experts.used > experts.count) {
        config.refuse(format!("{} of {} experts cannot be used", experts.used, experts.count), hint);
    }
}
