//! Compares an engine with its reference, and says what was proven.

mod behaviour;
mod comparison;
mod corpus;
mod eval;
mod fidelity;
mod limits;
mod states;
mod stored;
mod trial;
mod verdict;

use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::text::Text;
use enginery_model::{Result, Weights};

pub use self::corpus::Corpus;
pub use self::eval::{Baseline, Case, Eval, Evaluation, Metric};
pub use self::limits::{Limits, Prompt, Skip};
use self::stored::Stored;
pub use self::trial::Trial;
pub use self::verdict::{Check, Figures, Name, Ran, Verdict};

/// Hears which step runs and how far it is.
pub trait Observer {
    fn step(&mut self, name: &'static str);
    fn progress(&mut self, done: u64, total: u64);
}

pub struct Gate<'a> {
    pub checkpoint: &'a dyn Weights,
    /// Names the checkpoint's contents in the cache.
    pub checkpoint_id: &'a str,
    /// The checkpoint's own tokenizer and template, not the engine's copies.
    pub text: &'a Text,
    pub trial: Trial<'a>,
    /// The folder for reference results.
    pub cache: &'a Path,
}

impl Gate<'_> {
    /// An engine that is refused gives a verdict; an error means that there is none.
    pub fn run(&self, observer: &mut dyn Observer) -> Result<Verdict> {
        let Trial { engine, load, limits, .. } = self.trial;
        let mut verdict = Verdict::new(limits);
        let corpus = Corpus::new(self.checkpoint.description(), self.text, load, limits)?;

        observer.step("weights");
        let stored = Stored::open(&engine.join(GGUF), self.checkpoint.description())?;
        verdict.add(stored.check_against(self.checkpoint, observer));
        if verdict.has_failure() {
            return Ok(verdict.close());
        }

        // The reference is done before the engine is loaded, so that their memory does not add up.
        observer.step("reference");
        let expected = states::Expected::compute(self, &stored, &corpus, observer)?;

        observer.step("compare");
        let (model, text) = self.trial.open()?;
        if limits.applies(Skip::Tokenizer) {
            verdict.add(behaviour::tokenizer(self.text, &text, &model, limits.text.as_deref())?);
        }
        fidelity::judge(self, &model, &stored, &corpus, &expected, &mut verdict, observer)?;

        observer.step("generate");
        self.trial.behave((model, text), &mut verdict, observer)?;
        Ok(verdict.close())
    }
}
