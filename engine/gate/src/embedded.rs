//! The gate of a GGUF engine, which runs on the embedded runtime. This file puts the checks in order.

use enginery_model::files::GGUF;
use enginery_model::{Description, Error, ModelKind, Problem, Result};

use crate::architectures;
use crate::check::{Check, CheckName};
use crate::context::with_reference::{ContextComparison, ContextReference};
use crate::context::without_reference;
use crate::corpus::Corpus;
use crate::damage::original::OriginalModel;
use crate::engine_file::EngineFile;
use crate::gate::{Gate, ReferenceWeights};
use crate::limits::Skip;
use crate::observer::ProgressObserver;
use crate::reference_states::ReferenceStates;
use crate::settings::SettingsComparison;
use crate::setup::{EngineUnderTest, TunedEngine};
use crate::verdict::Verdict;
use crate::weights::gguf::GgufWeights;
use crate::weights::rounding;
use crate::{activations, damage, embeddings, logits, reranker, serving, settings, tokenizer};

/// Everything that the reference computes. The reference runs before the engine is loaded, so that the two do not need
/// memory at the same time.
#[derive(Default)]
struct ReferenceResults<'a> {
    /// A ready GGUF without a tokenizer of the model's own has no corpus until it is loaded.
    corpus: Option<Corpus>,
    states: ReferenceStates,
    context: Option<ContextComparison<'a>>,
}

impl<'a> Gate<'a> {
    /// Runs all checks. A refused engine gives a verdict too; an error means that no verdict was reached.
    pub fn run(&self, observer: &mut dyn ProgressObserver) -> Result<Verdict> {
        self.run_tuned(|_| TunedEngine::default(), observer)
    }

    /// Like [`Self::run`], but calls `tune` just before the engine first runs, so that one load serves both.
    pub fn run_tuned(
        &self,
        tune: impl FnOnce(&mut dyn ProgressObserver) -> TunedEngine,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Verdict> {
        let mut verdict = Verdict::new(self.setup.limits);
        self.run_checks(tune, &mut verdict, observer)?;
        Ok(verdict.finalize(self.setup.limits))
    }

    fn run_checks(
        &self,
        tune: impl FnOnce(&mut dyn ProgressObserver) -> TunedEngine,
        verdict: &mut Verdict,
        observer: &mut dyn ProgressObserver,
    ) -> Result<()> {
        observer.step("weights");
        let Some(file) = self.refuse_if_unreadable(EngineFile::open(self.setup.engine), verdict)? else {
            return Ok(());
        };
        let served_length = file.served_length(&self.setup);
        let source_model =
            self.source().map(|source| self.describe_as_stored(source.weights.description(), &file));
        let engine_weights = match &source_model {
            Some(model) => self.open_engine_weights(model, &file)?,
            None => None,
        };
        let weights_check = self.check_weights(&file, engine_weights.as_ref(), observer);
        if let Some(check) = self.refuse_if_unreadable(weights_check, verdict)? {
            verdict.add(check);
        }
        if verdict.has_failure() {
            return Ok(());
        }
        if let Some(model) = &source_model
            && self.setup.limits.applies(Skip::Settings)
        {
            let is_compiled = self.checkpoint.is_some();
            let own_keys = |comparison: &mut SettingsComparison| {
                architectures::of(model).compare_keys(model, comparison)
            };
            verdict.add(settings::check(&file, model, served_length, is_compiled, own_keys)?);
        }
        self.skip_checks_without_inputs(verdict);

        observer.step("reference");
        let results = self.run_reference(&file, engine_weights.as_ref(), verdict, observer)?;

        let tuned = tune(observer);
        let tuned_gate = Self { setup: self.setup.with_tuning(&tuned), ..*self };

        observer.step("compare");
        let Some(engine) = self.refuse_if_unreadable(self.load_comparable_engine(tuned), verdict)? else {
            return Ok(());
        };
        tuned_gate.compare(&engine, &file, engine_weights.as_ref(), results, verdict, observer)?;

        observer.step("generate");
        serving::add_checks(&tuned_gate.setup, engine, verdict, observer)
    }

    /// Returns the model whose weights and settings the engine must have. For a compiled engine that is its
    /// checkpoint, even where its predictions are compared with another model's.
    fn source(&self) -> Option<ReferenceWeights<'a>> {
        self.checkpoint.or(self.original)
    }

    /// Turns a failure to read a ready GGUF into a failed `weights` check, and returns `None` for it.
    ///
    /// Planning reads only a part of such a file. If the rest is unreadable, the engine is refused and not tried again.
    fn refuse_if_unreadable<T>(&self, result: Result<T>, verdict: &mut Verdict) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Error::Problem(problem)) if self.checkpoint.is_none() => {
                verdict.replace(Check::failed(CheckName::Weights, problem.message, &problem.hint));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Describes the model as the engine's file holds it. Another tool may store a tied head as a second copy of
    /// the embedding.
    fn describe_as_stored(&self, model: &Description, file: &EngineFile) -> Description {
        let has_second_copy = self.checkpoint.is_none() && file.has_tensor("output.weight");
        Description { tied_head: model.tied_head && !has_second_copy, ..model.clone() }
    }

    /// Opens the engine's weights for the reference. Returns `None` for a ready GGUF whose tensors are not laid
    /// out as the reference reads them.
    fn open_engine_weights<'m>(
        &self,
        model: &'m Description,
        file: &EngineFile,
    ) -> Result<Option<GgufWeights<'m>>> {
        let weights = GgufWeights::open(&self.setup.engine.join(GGUF), model)?;
        if self.checkpoint.is_some() || weights.has_expected_layout(file) {
            Ok(Some(weights))
        } else {
            Ok(None)
        }
    }

    /// Compares a compiled engine's weights with its checkpoint's, or scans a ready GGUF for damage.
    fn check_weights(
        &self,
        file: &EngineFile,
        engine_weights: Option<&GgufWeights>,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Check> {
        match (engine_weights, self.checkpoint, self.original) {
            (Some(engine), Some(checkpoint), _) => {
                Ok(rounding::check(engine, checkpoint.weights, self.transforms, observer))
            }
            (Some(engine), None, Some(original)) => {
                let original = OriginalModel { gguf: engine, weights: original.weights };
                damage::check(file, Some(original), observer)
            }
            _ => damage::check(file, None, observer),
        }
    }

    fn skip_checks_without_inputs(&self, verdict: &mut Verdict) {
        if self.text.is_none() {
            verdict.skip_missing(&[CheckName::Tokenizer], "the GGUF's own tokenizer is all that there is");
        }
        if self.reference().is_none() {
            let names = [&[CheckName::Settings][..], &CheckName::COMPARISONS].concat();
            verdict.skip_missing(&names, "there was no reference");
        }
        if self.checkpoint.is_none() {
            verdict.skip_missing(&[CheckName::Conversion], "the GGUF came ready");
        }
    }

    /// Returns the engine's weights only if it was compiled here, since a ready GGUF has no `conversion` check.
    fn compiled_weights<'w>(&self, weights: Option<&'w GgufWeights<'w>>) -> Option<&'w GgufWeights<'w>> {
        if self.checkpoint.is_some() { weights } else { None }
    }

    /// Computes the reference's side of each comparison, and adds the check `activations`, which needs no engine.
    fn run_reference<'w>(
        &'w self,
        file: &EngineFile,
        engine_weights: Option<&'w GgufWeights<'w>>,
        verdict: &mut Verdict,
        observer: &mut dyn ProgressObserver,
    ) -> Result<ReferenceResults<'w>> {
        let Some(text) = self.text else { return Ok(ReferenceResults::default()) };
        let corpus = Corpus::new(&file.summary, text, self.setup.load, self.setup.limits)?;
        let states =
            ReferenceStates::compute(self, self.compiled_weights(engine_weights), &corpus, observer)?;
        activations::add_check(self, &corpus, verdict)?;

        let mut context = None;
        if let Some(source) = self.source()
            && self.setup.limits.applies(Skip::Context)
        {
            let reference = match engine_weights {
                Some(weights) => ContextReference::Rounded(weights),
                None => ContextReference::Original(source.weights),
            };
            let served_length = file.served_length(&self.setup);
            let has_conversion_check = states.rounded.is_some();
            context = Some(ContextComparison::prepare(reference, text, served_length, has_conversion_check)?);
        }
        Ok(ReferenceResults { corpus: Some(corpus), states, context })
    }

    /// Loads the engine, and requires that its logits can be compared with the reference's.
    fn load_comparable_engine(&self, tuned: TunedEngine) -> Result<EngineUnderTest> {
        let engine = self.setup.load_engine(tuned)?;
        if let Some(reference) = self.reference() {
            let engine_tokens = engine.model.vocabulary_size();
            let reference_tokens = reference.weights.description().vocabulary;
            if engine_tokens != reference_tokens {
                let message =
                    format!("the engine has {engine_tokens} tokens, and its reference {reference_tokens}");
                return Err(Problem::new(message, "check that both are of one model").into());
            }
        }
        Ok(engine)
    }

    /// Runs the engine on the texts that the reference has run, and adds the checks that compare the two.
    fn compare(
        &self,
        engine: &EngineUnderTest,
        file: &EngineFile,
        engine_weights: Option<&GgufWeights>,
        results: ReferenceResults,
        verdict: &mut Verdict,
        observer: &mut dyn ProgressObserver,
    ) -> Result<()> {
        let limits = self.setup.limits;
        if let Some(text) = self.text
            && limits.applies(Skip::Tokenizer)
        {
            verdict.add(tokenizer::check(text, &engine.text, Some(&engine.model), limits.text.as_deref())?);
        }

        let corpus = match results.corpus {
            Some(corpus) => corpus,
            None => Corpus::new(&file.summary, &engine.text, self.setup.load, limits)?,
        };
        let states = &results.states;
        match limits.model_kind() {
            ModelKind::Generator => {
                let compiled = self.compiled_weights(engine_weights);
                logits::add_checks(self, &engine.model, compiled, &corpus, states, verdict, observer)?;
            }
            ModelKind::Embedder => embeddings::add_checks(self, &engine.model, &corpus, states, verdict)?,
            ModelKind::Reranker => reranker::add_checks(self, &engine.model, &corpus, states, verdict)?,
        }
        corpus.record_reach(verdict);

        if limits.applies(Skip::Context) && !verdict.has_failed(CheckName::Finite) {
            match results.context {
                Some(comparison) => comparison.add_check(&self.setup, &engine.model, verdict)?,
                None => verdict.add(without_reference::check_context(&self.setup, file, engine)?),
            }
        }
        Ok(())
    }
}
