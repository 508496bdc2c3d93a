//! A source's files, open for its compile and its gate.

use std::path::Path;

use enginery_base::error::Result;
use enginery_compiler::calibrate::Method;
use enginery_gate::{Gate, Known, Leeway, Trial};
use enginery_model::files::is_weights;
use enginery_model::text::Text;
use enginery_model::{Checkpoint, Files, Header, Parts};
use enginery_plan::survey;

use crate::worker::Source;

pub struct Opened<'a> {
    pub source: &'a Source,
    /// `None` for a ready GGUF, whose headers are in `ready`.
    pub checkpoint: Option<Checkpoint>,
    pub ready: Parts,
    weights_id: String,
    original: Option<Checkpoint>,
    /// The files that the engine takes over, and the template that it gets.
    pub companions: Files,
    pub template: Option<String>,
    pub text: Option<Text>,
}

impl<'a> Opened<'a> {
    pub fn new(source: &'a Source) -> Result<Self> {
        let changes = source.changes();
        let checkpoint =
            source.recipe.is_compiled().then(|| Checkpoint::changed(&source.files, &changes)).transpose()?;
        let original =
            source.reference.as_ref().map(|files| Checkpoint::changed(files, &changes)).transpose()?;
        let weights = source.files.0.iter().filter(|(name, _)| checkpoint.is_none() && is_weights(name));
        let headers = weights.map(|(name, path)| Header::read(name, path)).collect::<Result<_, _>>()?;
        let (ready, companions) =
            (Parts { files: source.files.clone(), headers }, source.files.with_text_of(changes.adapters()));
        let template = match checkpoint {
            Some(_) => source.template.clone(),
            None => survey::template(source.template.as_deref(), &ready)?,
        };
        let tokenizer =
            [&companions].into_iter().chain(&source.reference).find(|files| files.has_tokenizer());
        let text = tokenizer.map(|files| Text::load(files, template.as_deref())).transpose()?;
        let text = text.map(|text| text.fitted(source.contents.summary.vocabulary));
        let weights_id = source.recipe.weights_id(&source.recipe.files);
        Ok(Self { source, checkpoint, ready, weights_id, original, companions, template, text })
    }

    /// `cache` is the folder for reference results.
    pub fn gate<'b>(&'b self, trial: Trial<'b>, cache: &'b Path) -> Gate<'b> {
        let checkpoint = self.checkpoint.as_ref().map(|weights| Known { weights, id: &self.weights_id });
        let original = self.original.as_ref().zip(self.source.reference_id.as_ref());
        let original = original.map(|(weights, id)| Known { weights, id });
        Gate { checkpoint, leeway: self.leeway(), original, text: self.text.as_ref(), trial, cache }
    }

    pub fn leeway(&self) -> Leeway {
        let recipe = &self.source.recipe;
        Leeway {
            is_folded: recipe.method() != Method::Rtn,
            is_moved: matches!(recipe.method(), Method::Gptq | Method::Awq),
            shares_scales: recipe.tuning.as_ref().is_some_and(|tuning| tuning.plain.is_some())
                || recipe.export.as_ref().is_some_and(|export| export.artifact.is_rounded_at_load()),
        }
    }
}
