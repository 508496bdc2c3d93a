//! Detects renames: finds the existing job that a spec with a new name continues.

use std::collections::BTreeSet;

use crate::job::Job;

/// The facts by which two specs are compared. The traits of both specs must come from jobs, or both from outlines,
/// because the two compute their digests differently.
pub struct SpecTraits {
    /// A digest of all that a build depends on.
    pub inputs: String,
    /// A digest of what the spec says of the recipe.
    pub shape: Option<String>,
    /// The model, with any revision after an `@`.
    pub model: Option<String>,
    /// The job's name and its aliases.
    pub names: BTreeSet<String>,
    pub file: String,
    pub line: usize,
    /// Whether the job was removed before this edit.
    pub was_removed: bool,
}

impl SpecTraits {
    pub fn from_job(job: &Job) -> Self {
        Self {
            inputs: job.inputs_digest(),
            shape: Some(job.settings().shape),
            model: Some(job.origin.to_string()),
            names: job.names(),
            file: job.location.file.clone(),
            line: job.location.line,
            was_removed: false,
        }
    }

    fn model_without_revision(&self) -> Option<&str> {
        self.model.as_deref()?.split('@').next()
    }
}

/// The evidence that a spec continues a job. The fields are ordered from the strongest evidence to the weakest, because
/// the derived `Ord` compares them in that order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    same_inputs: bool,
    shares_a_name: bool,
    same_recipe: bool,
    same_model: bool,
    same_file: bool,
    same_line: bool,
}

impl Likeness {
    fn between(old: &SpecTraits, new: &SpecTraits) -> Self {
        Self {
            same_inputs: old.inputs == new.inputs,
            shares_a_name: !old.names.is_disjoint(&new.names),
            same_recipe: old.shape.is_some() && old.shape == new.shape,
            same_model: old.model.is_some() && old.model_without_revision() == new.model_without_revision(),
            same_file: old.file == new.file,
            same_line: old.line == new.line,
        }
    }

    fn suggests_rename_of(&self, old: &SpecTraits) -> bool {
        let is_same_spec = self.same_inputs || self.same_recipe;
        // A job that was removed earlier is less likely to be meant than one that goes in the same edit.
        is_same_spec || (!old.was_removed && (self.shares_a_name || self.same_model))
    }
}

/// An old job and a new spec that may be the same, by their indexes.
struct Candidate {
    likeness: Likeness,
    old_index: usize,
    new_index: usize,
}

/// Pairs jobs that have lost their specs with specs that have no job yet. The most alike are paired first, and each
/// job and spec is used at most once.
pub fn find_renames<Old: Copy, New: Copy>(
    old_jobs: &[(Old, SpecTraits)],
    new_specs: &[(New, SpecTraits)],
) -> Vec<(Old, New)> {
    let mut candidates = Vec::new();
    for (new_index, (_, new)) in new_specs.iter().enumerate() {
        for (old_index, (_, old)) in old_jobs.iter().enumerate() {
            let likeness = Likeness::between(old, new);
            if likeness.suggests_rename_of(old) {
                candidates.push(Candidate { likeness, old_index, new_index });
            }
        }
    }
    candidates.sort_by(|first, second| second.likeness.cmp(&first.likeness));

    let mut paired_jobs = BTreeSet::new();
    let mut paired_specs = BTreeSet::new();
    let mut renames = Vec::new();
    for Candidate { old_index, new_index, .. } in candidates {
        if paired_jobs.contains(&old_index) || paired_specs.contains(&new_index) {
            continue;
        }
        paired_jobs.insert(old_index);
        paired_specs.insert(new_index);
        renames.push((old_jobs[old_index].0, new_specs[new_index].0));
    }
    renames
}
