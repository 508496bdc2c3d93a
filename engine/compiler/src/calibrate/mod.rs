//! Rounds a model with its activations in view, half a layer at a time.

mod cost;
mod fold;
mod inputs;
mod notes;
mod rounder;
mod survey;
mod text;
mod witness;
mod work;

use std::collections::{HashMap, HashSet};

use enginery_model::{NormPlace, Problem, Result, Role, Weights};
use enginery_reference::{Block, Matrix, Reference};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cost::Cost;
use self::fold::{Fold, Folded};
pub use self::notes::Notes;
use self::rounder::Rounder;
pub use self::survey::{Losses, SURVEY_TOKENS};
pub use self::text::{Sample, built_in, windows};
use self::witness::Witness;
pub use self::work::Work;
use crate::Format;
use crate::quantize::{Form, Unfit};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Rtn,
    Awq,
    Gptq,
    Smoothquant,
}

pub struct Calibration<'a> {
    pub weights: &'a dyn Weights,
    pub method: Method,
    /// How much of the activations' outliers `smoothquant` moves into the weights.
    pub alpha: f32,
    /// Whether `gptq` makes up for the errors of the layers before, which takes twice the time.
    pub corrects_drift: bool,
    /// With none, `rtn` still rounds to plain forms.
    pub windows: &'a [&'a [u32]],
    pub work: &'a Work,
}

/// What each layer's input is in the original, and in the model as far as it is rounded.
struct Streams {
    original: Matrix,
    /// Only where drift is corrected.
    rounded: Option<Matrix>,
}

impl Calibration<'_> {
    /// Leaves in the work folder the bytes of each role that it rounds or changes, and goes on from where that
    /// folder ends. `progress` hears the finished layers, at the start too.
    pub fn run(&self, forms: &HashMap<Role, Form>, progress: &mut dyn FnMut(usize)) -> Result<Notes> {
        let (model, reference) = (self.weights.description(), Reference::new(self.weights));
        let (first, mut streams, mut notes) = match self.work.reached()? {
            Some(reached) => reached,
            None => {
                let original = reference.embed(self.windows)?;
                let rounded = (self.method == Method::Gptq && self.corrects_drift).then(|| original.clone());
                (0, Streams { original, rounded }, Notes::default())
            }
        };
        progress(first);
        for layer in first..model.layers {
            for block in Block::BOTH {
                streams = self.block(layer, block, streams, forms, &mut notes)?;
            }
            self.work.reach(layer + 1, &streams, &notes)?;
            progress(layer + 1);
        }
        let (head, is_guided) = (forms.get(&model.head()), matches!(self.method, Method::Gptq | Method::Awq));
        if !is_guided && head.is_some_and(|form| form.plain.is_some()) {
            let rounder = Rounder::new(self, self.weights, forms, HashMap::new(), None);
            rounder.finish(std::iter::once(model.head()), std::iter::empty(), &mut notes)?;
        } else if is_guided && model.embedding.is_none() && head.is_some_and(|form| form.rounds()) {
            let original = reference.last(streams.original)?;
            let rounded = streams.rounded.map(|x| reference.last(x)).transpose()?;
            Rounder::new(self, self.weights, forms, HashMap::new(), None)
                .head(original, rounded, &mut notes)?;
        }
        Ok(notes)
    }

    fn block(
        &self,
        layer: usize,
        block: Block,
        Streams { original, rounded }: Streams,
        forms: &HashMap<Role, Form>,
        notes: &mut Notes,
    ) -> Result<Streams> {
        let model = self.weights.description();
        // Where a block's output is added to its input as it is, the block can make up for that input's drift.
        let drift = rounded.as_ref().filter(|_| model.norm_place != NormPlace::Around);
        let drift = drift.map(|rounded| {
            original.clone().join(rounded, |a, b| a - b).scaled(1.0 / model.scales.residual.unwrap_or(1.0))
        });
        let witness = Witness::new(self.weights, self.method, rounded.is_some());
        let original = match self.windows {
            [] => original,
            windows => Reference::probed(self.weights, &witness).block(layer, block, original, windows)?,
        };
        self.require_finite(&original, layer, block)?;

        let (mut seen, caches) = witness.finish();
        let mut folded = Folded::new(self.weights);
        for fold in Fold::all(model, layer, block) {
            let site = inputs::site(fold.readers[0]);
            let Some(input) = seen.get(&site).map(|seen| &seen.input) else { continue };
            if let Some(scales) = self.scales(&fold, input, forms)? {
                let sites: HashSet<Role> = fold.readers.iter().map(|role| inputs::site(*role)).collect();
                seen.iter_mut()
                    .filter(|(site, _)| sites.contains(site))
                    .for_each(|(_, seen)| seen.divide(&scales));
                folded.add(&fold, &scales);
            }
        }
        notes.peaks.extend(seen.iter().map(|(site, seen)| (work::label(*site), seen.input.peak())));
        notes.peaks.extend(
            caches
                .into_iter()
                .map(|(role, peaks)| (notes::cache_label(role), folded.peak_of_outputs(role, &peaks))),
        );

        let rounder = Rounder::new(self, &folded, forms, seen, drift);
        let rounded = rounded
            .map(|x| Reference::probed(&folded, &rounder).block(layer, block, x, self.windows))
            .transpose()?;
        rounder.finish(fold::roles(model, layer, block), folded.changed(), notes)?;
        rounded.iter().try_for_each(|x| self.require_finite(x, layer, block))?;
        Ok(Streams { original, rounded })
    }

    fn require_finite(&self, x: &Matrix, layer: usize, block: Block) -> Result<()> {
        if x.is_finite() {
            return Ok(());
        }
        let model = self.weights.description();
        let is_near = |role: &Role| role.layer().is_none_or(|other| other == layer);
        for role in model.roles().filter(is_near) {
            if let Some(value) = self.weights.read_all(role)?.into_iter().find(|value| !value.is_finite()) {
                return Err(Unfit(value).problem(&self.weights.name(role), Format::F32).into());
            }
        }
        let part = if block == Block::Attention { "attention" } else { "feed-forward block" };
        let message = format!("on the calibration text, the {part} of layer {layer} gives NaN or infinity");
        Err(Problem::new(message, "the checkpoint overflows even in float32; check it and its config.json")
            .into())
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
