//! Which job a spec under a new name continues.

use std::collections::BTreeSet;

use crate::Job;

/// What two specs are compared by. The digests of both must have been made in the same way.
pub struct Traits {
    /// A digest of all that a build depends on.
    pub inputs: String,
    /// A digest of what the spec says of the recipe.
    pub shape: Option<String>,
    /// Any revision follows an `@`.
    pub model: Option<String>,
    /// Its name and its aliases.
    pub names: BTreeSet<String>,
    pub file: String,
    pub line: usize,
    /// The job was removed before this edit.
    pub was_removed: bool,
}

impl Traits {
    pub fn of(job: &Job) -> Self {
        Self {
            inputs: job.inputs(),
            shape: Some(job.settings().shape),
            model: Some(job.origin.to_string()),
            names: job.names(),
            file: job.place.file.clone(),
            line: job.place.line,
            was_removed: false,
        }
    }

    fn model_without_revision(&self) -> Option<&str> {
        self.model.as_deref()?.split('@').next()
    }
}

/// The signs that a spec is a job's own, from the strongest.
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
    fn between(old: &Traits, new: &Traits) -> Self {
        Self {
            same_inputs: old.inputs == new.inputs,
            shares_a_name: !old.names.is_disjoint(&new.names),
            same_recipe: old.shape.is_some() && old.shape == new.shape,
            same_model: old.model.is_some() && old.model_without_revision() == new.model_without_revision(),
            same_file: old.file == new.file,
            same_line: old.line == new.line,
        }
    }

    fn is_enough_for(&self, old: &Traits) -> bool {
        let is_same_spec = self.same_inputs || self.same_recipe;
        // A job that was removed earlier is less likely to be meant than one that goes in the same edit.
        is_same_spec || (!old.was_removed && (self.shares_a_name || self.same_model))
    }
}

/// Pairs the jobs whose specs are `gone` with the specs that have no job, the most alike first.
pub fn pair<Old: Copy, New: Copy>(gone: &[(Old, Traits)], newcomers: &[(New, Traits)]) -> Vec<(Old, New)> {
    let mut candidates = Vec::new();
    for (new_index, (_, new)) in newcomers.iter().enumerate() {
        for (old_index, (_, old)) in gone.iter().enumerate() {
            let likeness = Likeness::between(old, new);
            if likeness.is_enough_for(old) {
                candidates.push((likeness, old_index, new_index));
            }
        }
    }
    candidates.sort_by(|(first, ..), (second, ..)| second.cmp(first));
    let mut paired_jobs = BTreeSet::new();
    let mut paired_specs = BTreeSet::new();
    let mut pairs = Vec::new();
    for (_, old, new) in candidates {
        if !paired_jobs.contains(&old) && !paired_specs.contains(&new) {
            paired_jobs.insert(old);
            paired_specs.insert(new);
            pairs.push((gone[old].0, newcomers[new].0));
        }
    }
    pairs
}
