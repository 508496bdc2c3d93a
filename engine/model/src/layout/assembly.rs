//! Gives every role its tensor, from the checkpoint and the adapters, and accounts for every tensor that they have.

use std::collections::HashSet;
use std::sync::Arc;

use super::Layout;
use crate::adapter::{self, Lora, Saved};
use crate::config::MAX_WIDTH;
use crate::family::Place;
use crate::form::{Flaw, Form};
use crate::tensor::Shared;
use crate::{Description, Problem, Role};

/// A wrong width is wrong in every layer; a few examples say as much.
const EXAMPLES: usize = 3;

pub struct Assembly {
    form: Box<dyn Form>,
    adapters: Vec<Lora>,
    /// Of the checkpoint, and of the adapters.
    flaws: [Vec<Flaw>; 2],
}

impl Assembly {
    pub fn new(form: Box<dyn Form>, adapters: Vec<Lora>) -> Self {
        Self { form, adapters, flaws: Default::default() }
    }

    /// `source` is what messages call the config.
    pub fn run(mut self, layout: &mut Layout, source: &str) -> Result<(), Vec<Problem>> {
        self.ends(layout);
        let (model, mut seen) = (&layout.description, HashSet::new());
        for role in model.roles().filter(|role| !matches!(role, Role::Embedding | Role::Head)) {
            let place = (layout.locate)(model, role);
            if seen.insert(place.tensor.clone()) {
                let (base, saved) = (self.base(model, role, &place), self.saved(&place));
                let tensor = saved.and_then(|saved| self.fitting(saved, &place)).or(base);
                layout.tensors.extend(
                    tensor.and_then(|tensor| Some((place.tensor.clone(), self.merge(&place, tensor)?))),
                );
            }
        }
        // A module that could not be read would seem to have float weights.
        if self.flaws[0].is_empty() {
            match self.form.quantizers(model, layout.locate) {
                Ok(quantizers) => layout.quantizers = quantizers,
                Err(flaw) => self.flaws[0].push(flaw),
            }
        }
        let rest = self.form.finish();
        layout.zeros = rest.zeros;
        if !layout.quantizers.is_empty() {
            layout.warnings.push(
                "the engine leaves out the checkpoint's rounding of activations; the gate measures what that changes"
                    .into(),
            );
        }
        if rest.has_unread_scales {
            layout.warnings.push(
                "the checkpoint's rounding of activations is not applied: only its weights are read".into(),
            );
        }
        let [own, adapters] = self.flaws;
        let mismatch = format!("check that {source} belongs to these weights");
        let mut problems = explain("checkpoint", own, rest.unused, source, &mismatch);
        if problems.is_empty() {
            let unused = self.adapters.into_iter().flat_map(Lora::unused).collect();
            problems =
                explain("adapter", adapters, unused, "the model", "check that it was trained on this model");
        }
        if problems.is_empty() { Ok(()) } else { Err(problems) }
    }

    fn base(&mut self, model: &Description, role: Role, place: &Place) -> Option<Shared> {
        self.form.take(model, role, place).map_err(|flaw| self.flaws[0].push(flaw)).ok()
    }

    fn saved(&mut self, place: &Place) -> Option<Saved> {
        let mut all: Vec<Saved> =
            self.adapters.iter_mut().filter_map(|lora| lora.take_saved(&place.tensor)).collect();
        if all.len() > 1 {
            self.flaws[1]
                .push(Flaw::Unreadable(format!("`{}`, which two adapters would replace", place.tensor)));
        }
        all.pop()
    }

    fn fitting(&mut self, Saved { stored, .. }: Saved, place: &Place) -> Option<Shared> {
        let stored = if place.transposed { stored.flipped() } else { stored };
        if stored.shape == place.shape && stored.is_float() {
            return Some(Arc::new(stored));
        }
        self.flaws[1].push(Flaw::shape(&place.tensor, &stored.shape, &place.shape));
        None
    }

    fn merge(&mut self, place: &Place, base: Shared) -> Option<Shared> {
        let merged = self.adapters.iter_mut().try_fold(base, |tensor, lora| lora.merge(place, tensor));
        merged.map_err(|flaw| self.flaws[1].push(flaw)).ok()
    }

    fn patch(&mut self, place: &Place, base: Shared) -> Option<Shared> {
        let patched = self.adapters.iter_mut().try_fold(base, |tensor, lora| {
            Ok(lora.take_rows(place)?.into_iter().fold(tensor, adapter::patch))
        });
        patched.map_err(|flaw| self.flaws[1].push(flaw)).ok()
    }

    /// Embedding and head. An adapter may give them more or fewer rows, and may part them where they were one.
    fn ends(&mut self, layout: &mut Layout) {
        let (model, locate) = (&mut layout.description, layout.locate);
        let has_head = model.embedding.is_none();
        let places = |model: &Description| [Role::Embedding, Role::Head].map(|role| locate(model, role));
        let [first, last] = places(model);
        if model.tied_head {
            self.form.drop_alias(&last, &first);
        }
        let embedding = self.base(model, Role::Embedding, &first);
        let head = (has_head && (!model.tied_head || self.form.offers(&last)))
            .then(|| self.base(model, Role::Head, &last));
        // A stored head wins over tying, as in transformers: where the two are equal, nothing changes.
        let head = if model.tied_head && model.gguf.ties_head {
            layout.idle_head = head.flatten();
            None
        } else {
            head
        };
        let stay_tied = self.adapters.iter().all(|lora| lora.keeps_tied() || !lora.touches(&first.tensor));

        let is_tying = stay_tied && self.adapters.iter().any(|lora| lora.touches(&first.tensor));

        let saved = [self.saved(&first), has_head.then(|| self.saved(&last)).flatten()];
        let rows = saved.iter().flatten().find_map(|saved| saved.stored.shape.first().copied());
        let is_resized = rows.is_some_and(|rows| rows != model.vocabulary);
        model.vocabulary = rows.unwrap_or(model.vocabulary).clamp(1, MAX_WIDTH);
        let [first, last] = places(model);
        let [(is_own, own_embedding), (is_own_head, own_head)] =
            [(&first, 0), (&last, 1)].map(|(place, index)| {
                let saved = saved[index].clone();
                (
                    saved.as_ref().is_some_and(|saved| saved.is_copy),
                    saved.and_then(|saved| self.fitting(saved, place)),
                )
            });
        let (embedding, head) =
            (embedding.filter(|_| !is_resized), head.map(|head| head.filter(|_| !is_resized)));
        let (embedding, head) = match head {
            Some(head) => (own_embedding.or(embedding), own_head.or(head)),
            // One tensor serves both, unless an adapter has a copy for one of them.
            None => {
                let shared = own_embedding.clone().filter(|_| !is_own || stay_tied);
                let shared = shared.or(own_head.clone().filter(|_| !is_own_head)).or(embedding);
                let head = own_head.filter(|_| is_own_head && !(is_own && stay_tied));
                (own_embedding.filter(|_| is_own).or(shared.clone()), head.or(shared))
            }
        };
        let is_one = embedding.as_ref().zip(head.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        let embedding = embedding.and_then(|tensor| self.patch(&first, tensor));
        let head = if is_one { embedding.clone() } else { head }.filter(|_| has_head);
        let head =
            head.and_then(|tensor| self.merge(&last, tensor)).and_then(|tensor| self.patch(&last, tensor));
        let merged = embedding.clone().and_then(|tensor| self.merge(&first, tensor));
        let same = |a: &Option<Shared>, b: &Option<Shared>| {
            a.as_ref().zip(b.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
        };
        model.tied_head = same(&merged, &head) || (is_one && is_tying);
        // peft saves the same change once more for the head.
        if model.tied_head && !same(&merged, &head) && !same(&embedding, &head) {
            layout.idle_head = head.clone();
        }
        for (place, tensor, is_wanted) in [(first, merged, true), (last, head, has_head && !model.tied_head)]
        {
            match tensor.filter(|_| is_wanted) {
                Some(tensor) => _ = layout.tensors.insert(place.tensor, tensor),
                None if is_wanted && is_resized => {
                    self.flaws[1].push(Flaw::Missing(format!("`{}` of {:?}", place.tensor, place.shape)))
                }
                None => {}
            }
        }
    }
}

fn explain(who: &str, flaws: Vec<Flaw>, unused: Vec<String>, source: &str, mismatch: &str) -> Vec<Problem> {
    let mut found: [Vec<String>; 3] = Default::default();
    for flaw in flaws {
        match flaw {
            Flaw::Missing(what) => found[0].push(what),
            Flaw::Misshapen(what) => found[1].push(what),
            Flaw::Unreadable(what) => found[2].push(what),
        }
    }
    let [missing, misshapen, unreadable] = found;
    // The other parts of a tensor that was refused are no news.
    let unused = unused
        .iter()
        .filter(|_| misshapen.is_empty() && unreadable.is_empty())
        .map(|name| format!("`{name:.200}`"))
        .collect();
    let lacks = match missing.iter().any(|name| name.contains("lm_head")) && who == "checkpoint" {
        true => "check that no shard is missing; without `lm_head.weight`, config.json needs `tie_word_embeddings: true`".into(),
        false => format!("check that no file is missing, and {mismatch}"),
    };
    [
        (missing, format!("the {who} lacks tensors"), lacks),
        (
            misshapen,
            format!("tensors of the {who} do not have the shape that {source} gives"),
            mismatch.into(),
        ),
        (
            unreadable,
            format!("tensors of the {who} cannot be read"),
            "docs/models.md lists the forms that are read".into(),
        ),
        (unused, format!("the {who} has tensors that the architecture would not use"), mismatch.into()),
    ]
    .into_iter()
    .filter(|(found, ..)| !found.is_empty())
    .map(|(found, what, hint)| Problem::new(format!("{what}: {}", examples(&found)), hint))
    .collect()
}

fn examples(found: &[String]) -> String {
    match found.split_at(found.len().min(EXAMPLES)) {
        (shown, []) => shown.join(", "),
        (shown, rest) => format!("{}, and {} more", shown.join(", "), rest.len()),
    }
}
