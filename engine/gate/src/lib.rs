//! Compares an engine with its reference, and says what was proven.

mod activations;
mod adapter;
mod behaviour;
mod comparison;
mod corpus;
mod damage;
mod engine_file;
mod eval;
mod export;
mod fidelity;
mod finite;
mod folds;
mod limits;
mod reach;
mod rows;
mod settings;
mod spread;
mod states;
mod stored;
mod trial;
pub mod turns;
mod vectors;
mod verdict;

use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::text::Text;
use enginery_model::{Description, Error, Problem, Result, Weights};
use enginery_runtime::llama::Model;

pub use self::corpus::{Corpus, WINDOW};
use self::engine_file::EngineFile;
pub use self::eval::{Baseline, Case, Eval, Evaluation, Metric};
pub use self::export::{Choices, Endpoint, Export, Reply, Simulated};
pub use self::folds::Folds;
pub use self::limits::{Limits, Prompt, Skip};
use self::reach::{Comparison, Oracle, Unaided};
use self::rows::Decoded;
pub use self::rows::Leeway;
use self::stored::ReadBack;
pub use self::trial::{Adopted, Trial, Tuned};
pub use self::verdict::{Check, Figures, Name, Ran, Verdict};

/// Hears which step runs and how far it is.
pub trait Observer {
    fn step(&mut self, name: &'static str);
    fn progress(&mut self, done: u64, total: u64);
}

/// Weights that the reference can run.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub weights: &'a dyn Weights,
    /// Names their contents in the cache.
    pub id: &'a str,
}

pub struct Gate<'a> {
    /// What the engine was compiled from. A ready GGUF has none.
    pub checkpoint: Option<Known<'a>>,
    pub leeway: Leeway,
    /// The model before it was quantized, which the engine is then held to.
    pub original: Option<Known<'a>>,
    /// The model's own tokenizer and template, not the engine's copies. A ready GGUF may have none.
    pub text: Option<&'a Text>,
    pub trial: Trial<'a>,
    /// The folder for reference results.
    pub cache: &'a Path,
}

impl<'a> Gate<'a> {
    /// An engine that is refused gives a verdict; an error means that there is none.
    pub fn run(&self, observer: &mut dyn Observer) -> Result<Verdict> {
        self.run_tuned(|_| Tuned::default(), observer)
    }

    /// `tune` is called just before the engine first runs, so that one load serves both.
    pub fn run_tuned(
        &self,
        tune: impl FnOnce(&mut dyn Observer) -> Tuned,
        observer: &mut dyn Observer,
    ) -> Result<Verdict> {
        let mut verdict = Verdict::new(self.trial.limits);
        self.judge(tune, &mut verdict, observer)?;
        Ok(verdict.close(self.trial.limits))
    }

    /// The plan has not seen all of another tool's file, so one that cannot be read is refused, and not tried again.
    fn unless_unreadable<T>(&self, read: Result<T>, verdict: &mut Verdict) -> Result<Option<T>> {
        match read {
            Err(Error::Problem(problem)) if self.checkpoint.is_none() => {
                verdict.replace(Check::new(Name::Weights, false, problem.message, &problem.hint));
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn reference(&self) -> Option<Known<'a>> {
        self.original.or(self.checkpoint)
    }

    /// The model as the engine's file holds it. Another tool may store a head that is the embedding a second time.
    fn stored_model(&self, model: &Description, file: &EngineFile) -> Description {
        let has_second_copy = self.checkpoint.is_none() && file.data.tensor("output.weight").is_ok();
        Description { tied_head: model.tied_head && !has_second_copy, ..model.clone() }
    }

    fn require_vocabulary(&self, model: &Model) -> Result<()> {
        let own = model.vocabulary();
        match self.reference().map(|known| known.weights.description().vocabulary) {
            Some(rows) if rows != own => {
                let message = format!("the engine has {own} tokens, and its reference {rows}");
                Err(Problem::new(message, "check that both are of one model").into())
            }
            _ => Ok(()),
        }
    }

    fn judge(
        &self,
        tune: impl FnOnce(&mut dyn Observer) -> Tuned,
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Trial { engine, load, limits, .. } = self.trial;
        observer.step("weights");
        let Some(file) = self.unless_unreadable(EngineFile::open(engine), verdict)? else { return Ok(()) };
        let served = file.served_length(&self.trial);
        // A compiled engine must be its checkpoint, even where it is held to another model's predictions.
        let source = self.checkpoint.or(self.original);
        let source_model = source.map(|known| self.stored_model(known.weights.description(), &file));
        let read_back =
            source_model.as_ref().map(|model| ReadBack::open(&engine.join(GGUF), model)).transpose()?;
        let read_back = read_back.filter(|stored| self.checkpoint.is_some() || stored.matches(&file));
        let stored = if self.checkpoint.is_some() { read_back.as_ref() } else { None };

        let weights = match stored.zip(self.checkpoint) {
            Some((stored, checkpoint)) => {
                Ok((stored as &dyn Decoded).check_against(checkpoint.weights, self.leeway, observer))
            }
            None => {
                let original = read_back.as_ref().zip(source);
                let original =
                    original.map(|(stored, known)| damage::Original { stored, weights: known.weights });
                damage::check(&file, original, observer)
            }
        };
        if let Some(check) = self.unless_unreadable(weights, verdict)? {
            verdict.add(check);
        }
        if verdict.has_failure() {
            return Ok(());
        }
        if let Some(model) = &source_model
            && limits.applies(Skip::Settings)
        {
            verdict.add(settings::check(&file, model, served, self.checkpoint.is_some())?);
        }
        verdict.skip_if(
            self.text.is_none(),
            &[Name::Tokenizer],
            "the GGUF's own tokenizer is all that there is",
        );
        verdict.skip_if(
            self.reference().is_none(),
            &[Name::Settings, Name::Kl, Name::KlP99, Name::Top1, Name::Cosine],
            "there was no reference",
        );
        verdict.skip_if(self.checkpoint.is_none(), &[Name::Conversion], "the GGUF came ready");

        // The reference is done before the engine is loaded, so that their memory does not add up.
        observer.step("reference");
        let corpus = self.text.map(|text| Corpus::new(text, load, limits)).transpose()?;
        let expected =
            corpus.as_ref().map(|corpus| states::Expected::compute(self, stored, corpus, observer));
        let expected = expected.transpose()?.unwrap_or_default();
        if let Some(corpus) = &corpus {
            activations::judge(self, corpus, verdict)?;
        }
        let comparison = match source.zip(self.text) {
            Some((known, text)) if limits.applies(Skip::Context) => {
                let oracle = read_back.as_ref().map_or(Oracle::Original(known.weights), Oracle::Rounded);
                Some(Comparison::prepare(oracle, text, served, expected.rounded.is_some())?)
            }
            _ => None,
        };

        let tuned = tune(observer);
        let gate = &Self { trial: self.trial.with(&tuned), ..*self };

        observer.step("compare");
        let opened =
            self.trial.open(tuned).and_then(|opened| self.require_vocabulary(&opened.0).map(|()| opened));
        let Some((model, text)) = self.unless_unreadable(opened, verdict)? else { return Ok(()) };
        if let Some(original) = self.text.filter(|_| limits.applies(Skip::Tokenizer)) {
            verdict.add(behaviour::tokenizer(original, &text, Some(&model), limits.text.as_deref())?);
        }
        let corpus = corpus.map_or_else(|| Corpus::new(&text, load, limits), Ok)?;
        match limits.min_cosine {
            Some(_) => vectors::judge(gate, &model, &corpus, &expected, verdict)?,
            None => fidelity::judge(gate, &model, stored, &corpus, &expected, verdict, observer)?,
        }

        corpus.note_reach(verdict);
        if limits.applies(Skip::Context) && !verdict.has_failed(Name::Finite) {
            match comparison {
                Some(comparison) => comparison.judge(&gate.trial, &model, verdict)?,
                None => verdict
                    .add(Unaided { trial: &gate.trial, file: &file, model: &model, text: &text }.context()?),
            }
        }

        observer.step("generate");
        gate.trial.behave((model, text), verdict, observer)
    }
}
