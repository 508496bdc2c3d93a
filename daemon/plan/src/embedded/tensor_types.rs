//! Applies a spec's `lm_head`, `embedding` and `rules`, in that order, to the tensors of a GGUF.

use std::collections::BTreeMap;

use enginery_compiler::Format;
use enginery_compiler::gguf::{QuantizableTensor, TypeOverrides};
use enginery_model::{ModelLayout, Problem, Role};
use enginery_spec::{Job, excerpt};
use wildmatch::WildMatch;

use crate::compilation::Compilation;
use crate::problems::{REMOVE_IT, SpecProblems};

/// Returns the type of each tensor that the spec names.
pub fn assign_types(
    compilation: &Compilation,
    matrices: &[QuantizableTensor],
    warnings: &mut Vec<String>,
) -> Result<TypeOverrides, Vec<Problem>> {
    let Compilation { job, layout, .. } = *compilation;
    let mut assigner =
        TypeAssigner { job, layout, matrices, assigned: BTreeMap::new(), problems: SpecProblems::new(job) };
    assigner.assign_head_and_embedding();
    for index in 0..job.spec.quantization.rules.len() {
        assigner.apply_rule(index, warnings);
    }
    let problems = assigner.problems.into_vec();
    if !problems.is_empty() {
        return Err(problems);
    }
    Ok(assigner.assigned.into_iter().map(|(name, assignment)| (name, assignment.format)).collect())
}

struct TypeAssigner<'a> {
    job: &'a Job,
    layout: &'a ModelLayout,
    matrices: &'a [QuantizableTensor],
    /// The assignments so far, by the GGUF's tensor name.
    assigned: BTreeMap<String, Assignment>,
    problems: SpecProblems<'a>,
}

struct Assignment {
    format: Format,
    /// The spec key that gave the tensor this type.
    key: String,
}

impl<'a> TypeAssigner<'a> {
    fn assign_head_and_embedding(&mut self) {
        let model = &self.layout.description;
        let spec = &self.job.spec.quantization;
        if let Some(weights) = spec.lm_head {
            let head = if model.embedding.is_some() { None } else { self.stack_of(model.head()) };
            self.assign_one("quantization.lm_head", head, weights.format());
        }
        if let Some(weights) = spec.embedding {
            self.assign_one("quantization.embedding", self.stack_of(Role::Embedding), weights.format());
        }
    }

    /// Finds the GGUF tensor that holds only the matrix with this role. A role says which weight of the model a matrix
    /// is, such as the embedding, whatever a file calls it.
    fn stack_of(&self, role: Role) -> Option<&'a QuantizableTensor> {
        self.matrices.iter().find(|matrix| matrix.roles == [role])
    }

    fn assign_one(&mut self, key: &str, matrix: Option<&QuantizableTensor>, format: Format) {
        let Some(matrix) = matrix else {
            return self.problems.refuse(key, "has no effect on an embedding model", REMOVE_IT);
        };
        let earlier = self.assigned.insert(matrix.name.clone(), Assignment { format, key: key.into() });
        if earlier.is_some_and(|earlier| earlier.format != format) {
            let cause = "differs from `lm_head`, but this model has one tensor for both";
            self.problems.refuse(key, cause, "remove one of the two");
        }
    }

    fn apply_rule(&mut self, index: usize, warnings: &mut Vec<String>) {
        let rule = &self.job.spec.quantization.rules[index];
        let key = format!("quantization.rules[{index}]");
        let pattern = WildMatch::new(&rule.pattern);
        let matches_name = |name: &str| pattern.matches(name) || pattern.matches(module_name(name));
        let layout = self.layout;
        let matches_role = |role: Role| {
            // A tied head has no name of its own in a checkpoint.
            let is_head = role == layout.description.head() && layout.description.embedding.is_none();
            matches_name(&layout.name(role)) || (is_head && rule.pattern == "lm_head")
        };

        let mut has_effect = false;
        let mut shadowing_key = None;
        let mut partly_matched = None;
        for matrix in self.matrices {
            let matched_roles =
                matrix.roles.iter().filter(|role| matches_name(&matrix.name) || matches_role(**role)).count();
            if matched_roles == 0 {
                continue;
            }
            if let Some(earlier) = self.assigned.get(&matrix.name) {
                shadowing_key = Some(earlier.key.clone());
                continue;
            }
            let assignment = Assignment { format: rule.weights.format(), key: key.clone() };
            self.assigned.insert(matrix.name.clone(), assignment);
            has_effect = true;
            if partly_matched.is_none() && matched_roles < matrix.roles.len() {
                partly_matched = Some(&matrix.name);
            }
        }
        if let Some(tensor) = partly_matched {
            warnings
                .push(format!("`{key}` matches a part of `{tensor}`, and all of that tensor gets its type"));
        }
        if has_effect {
            return;
        }
        let pattern = excerpt(&rule.pattern);
        if let Some(earlier_key) = shadowing_key {
            let cause = format!(
                "(`{pattern}`) matches only tensors that have a type already, as from `{earlier_key}`"
            );
            let hint =
                "`lm_head` and `embedding` count first, then the first rule that matches a part of a tensor";
            self.problems.refuse(&key, &cause, hint);
        } else {
            let hint = self.pattern_hint();
            self.problems.refuse(&key, &format!("(`{pattern}`) matches no matrix"), &hint);
        }
    }

    fn pattern_hint(&self) -> String {
        let mut examples = Vec::new();
        for matrix in self.matrices.iter().filter(|matrix| matrix.roles[0].layer() == Some(0)) {
            let checkpoint_name = self.layout.name(matrix.roles[0]);
            examples.push(format!("{} or {}", module_name(&checkpoint_name), module_name(&matrix.name)));
        }
        format!(
            "a pattern must match a whole name, with `*` for any text and `?` for one character; the first layer has {}",
            examples.join(", ")
        )
    }
}

fn module_name(tensor_name: &str) -> &str {
    tensor_name.strip_suffix(".weight").unwrap_or(tensor_name)
}
