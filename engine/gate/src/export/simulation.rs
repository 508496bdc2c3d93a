//! Runs the checks of an export in order: first those that simulate its runtime, then those that need replies.

use enginery_model::text::TextProcessor;
use enginery_model::{Error, Files, Result};
use enginery_reference::Reference;

use super::endpoint::RuntimeEndpoint;
use super::format::ExportFormat;
use super::probes::NextTokenProbes;
use super::rank_file::DAMAGED_HINT;
use super::ranks::Ranks;
use super::{context, replies, weights};
use crate::adopted::carry_over_verdict;
use crate::check::{Check, CheckName, Ran};
use crate::corpus::Corpus;
use crate::finite::BAD_CHECKPOINT_HINT;
use crate::gate::Gate;
use crate::limits::Skip;
use crate::observer::ProgressObserver;
use crate::reference_states::{ReferenceStates, windows_per_pass};
use crate::setup::GateSetup;
use crate::statistics::{self, PositionScore};
use crate::verdict::Verdict;
use crate::{activations, logits, tokenizer};

/// A verdict on an export that still lacks the checks on replies. [`Self::finish`] adds them.
pub struct SimulatedVerdict<'a> {
    setup: GateSetup<'a>,
    verdict: Verdict,
    /// These inputs are `None` if the simulation stopped early at a failed check.
    reply_inputs: Option<ReplyInputs>,
}

/// What the checks on replies take over from the simulation.
struct ReplyInputs {
    /// The engine's own tokenizer and template.
    text: TextProcessor,
    probes: NextTokenProbes,
}

impl SimulatedVerdict<'_> {
    pub fn has_failure(&self) -> bool {
        self.verdict.has_failure()
    }

    /// Returns the probes with which a server that starts only later can be verified.
    pub fn probes(&self) -> Option<NextTokenProbes> {
        self.reply_inputs.as_ref().map(|inputs| inputs.probes.clone())
    }

    /// Adds the checks on replies. Without the runtime's server, the replies are simulated too.
    pub fn finish(
        mut self,
        export: &ExportFormat,
        server: Option<&dyn RuntimeEndpoint>,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Verdict> {
        let setup = &self.setup;
        if let Some(ReplyInputs { text, probes }) = &self.reply_inputs
            && !self.verdict.has_failure()
        {
            observer.step("generate");
            match server {
                Some(server) => replies::add_server_checks(server, text, probes, setup, &mut self.verdict),
                None => {
                    let ranks = export.read_ranks(setup.engine)?;
                    replies::add_simulated_checks(&ranks, text, setup, &mut self.verdict);
                }
            }
        }
        Ok(self.verdict.finalize(setup.limits))
    }
}

impl<'a> Gate<'a> {
    /// Runs the checks that need no server. Without a checkpoint, those that need one are carried over from the
    /// `earlier` verdict, which was reached on the same bytes where they were built.
    pub fn simulate(
        &self,
        export: &ExportFormat,
        earlier: Option<&Verdict>,
        observer: &mut dyn ProgressObserver,
    ) -> Result<SimulatedVerdict<'a>> {
        let setup = self.setup;
        let mut verdict = match self.checkpoint {
            Some(_) => Verdict::new(setup.limits),
            None => carry_over_verdict(earlier, setup.limits),
        };
        observer.step("weights");
        let reply_inputs = match export.read_ranks(setup.engine) {
            Ok(ranks) => self.check_ranks(export, &ranks, &mut verdict, observer)?,
            Err(Error::Problem(problem)) => {
                verdict.replace(Check::failed(CheckName::Weights, problem.message, DAMAGED_HINT));
                None
            }
            Err(error) => return Err(error),
        };
        // The checks that exports share with embedded engines mark themselves as run on the runtime, but here they ran
        // in the simulation.
        for check in &mut verdict.checks {
            if check.ran == Ran::Runtime {
                check.ran = Ran::Simulation;
            }
        }
        Ok(SimulatedVerdict { setup, verdict, reply_inputs })
    }

    fn check_ranks(
        &self,
        export: &ExportFormat,
        ranks: &Ranks,
        verdict: &mut Verdict,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Option<ReplyInputs>> {
        let GateSetup { engine, load, limits, .. } = self.setup;
        if let Some(checkpoint) = self.checkpoint {
            verdict.add(weights::check(self, ranks, checkpoint.weights, observer)?);
        }
        if verdict.has_failure() {
            return Ok(None);
        }
        // The check `weights` has compared the settings.
        if self.checkpoint.is_some() && limits.applies(Skip::Settings) {
            verdict.add(Check::passed(CheckName::Settings, "the engine's settings are the checkpoint's"));
        }
        let engine_text = TextProcessor::load(&Files::in_folder(engine)?, None)?
            .truncated_to_embedding(ranks.model.vocabulary);
        let corpus = Corpus::for_generation(self.text.unwrap_or(&engine_text), load, limits)?;
        if let Some(text) = self.text
            && limits.applies(Skip::Tokenizer)
        {
            verdict.add(tokenizer::check(text, &engine_text, None, limits.text.as_deref())?);
        }

        observer.step("reference");
        let reference_states = ReferenceStates::compute(self, None, &corpus, observer)?;
        activations::add_check(self, &corpus, verdict)?;

        observer.step("compare");
        let mut windows = corpus.window_ids();
        if self.checkpoint.is_none() {
            windows.truncate(1);
        }
        let engine_states = simulate_states(ranks, &windows, observer)?;
        let english = corpus.conversion_ids();
        let english_logits =
            ranks.simulation().logits(&engine_states[0][..english.len() * ranks.model.hidden])?;
        let probes = NextTokenProbes::from_logits(&english_logits, english);

        let Some(reference) = self.reference() else {
            let scores = statistics::score_without_reference(&english_logits, english);
            verdict.add(check_engine_is_finite(ranks, &[scores], &[english])?.with_reach(english.len()));
            return Ok(Some(ReplyInputs { text: engine_text, probes }));
        };
        let forward_pass = Reference::new(reference.weights);
        let mut scores = Vec::new();
        for (index, ids) in windows.iter().enumerate() {
            let reference_logits = forward_pass.logits(&reference_states.windows[index])?;
            let engine_logits = ranks.simulation().logits(&engine_states[index])?;
            scores.push(statistics::compare_logits(&reference_logits, &engine_logits, ids));
        }
        verdict.add(check_both_are_finite(&forward_pass, ranks, &scores, &windows)?);
        if verdict.has_failed(CheckName::Finite) {
            return Ok(None);
        }

        add_prediction_checks(&self.setup, &corpus, &scores, verdict);
        if let Some(short_positions) = reference.weights.description().short_rope_positions() {
            context::add_long_rope_hints(short_positions, verdict);
        }
        if limits.applies(Skip::Context) {
            let check = context::check(ranks, &engine_text, load.sequence_length, export.applies_window())?;
            verdict.figures.reach = check.reach;
            verdict.add(check);
        }
        Ok(Some(ReplyInputs { text: engine_text, probes }))
    }
}

/// Returns the simulated engine's last hidden states for each window.
fn simulate_states(
    ranks: &Ranks,
    windows: &[&[u32]],
    observer: &mut dyn ProgressObserver,
) -> Result<Vec<Vec<f32>>> {
    let layers = ranks.model.layers.len();
    let total = (windows.len() * layers) as u64;
    let mut states = Vec::new();
    for batch in windows.chunks(windows_per_pass(windows)) {
        let done_before = states.len() * layers;
        let mut on_progress =
            |layers_done| observer.progress((done_before + batch.len() * layers_done) as u64, total);
        states.extend(ranks.simulation().states(batch, &mut on_progress)?);
    }
    Ok(states)
}

/// Adds `perplexity`, `kl`, `kl_p99` and `top1`, from the scores of each window of the corpus.
fn add_prediction_checks(
    setup: &GateSetup,
    corpus: &Corpus,
    scores: &[Vec<PositionScore>],
    verdict: &mut Verdict,
) {
    if setup.limits.applies(Skip::Perplexity) {
        let has_reference = true;
        logits::add_perplexity_check(&scores[0], has_reference, setup.limits, verdict);
    }
    let mut scored = Vec::new();
    for (window, window_scores) in corpus.windows.iter().zip(scores) {
        if window.is_scored {
            scored.extend_from_slice(window_scores);
        }
    }
    logits::add_kl_and_top1_checks(&scored, setup, verdict);
    corpus.record_reach(verdict);
}

/// Makes the check `finite`. If both sides overflow, it blames the checkpoint.
fn check_both_are_finite(
    reference: &Reference,
    ranks: &Ranks,
    scores: &[Vec<PositionScore>],
    windows: &[&[u32]],
) -> Result<Check> {
    match scores.iter().position(|window| window.iter().any(|score| !score.is_reference_finite)) {
        Some(index) => {
            report_overflow("the checkpoint itself", reference, windows[index], BAD_CHECKPOINT_HINT)
        }
        None => check_engine_is_finite(ranks, scores, windows),
    }
}

fn check_engine_is_finite(ranks: &Ranks, scores: &[Vec<PositionScore>], windows: &[&[u32]]) -> Result<Check> {
    let hint = "its activations overflow; set `target.dtype: bfloat16`";
    match scores.iter().position(|window| window.iter().any(|score| !score.is_engine_finite)) {
        Some(index) => report_overflow("the engine", &ranks.simulation(), windows[index], hint),
        None => Ok(Check::passed(CheckName::Finite, "all logits are finite")),
    }
}

/// Runs the window again to find where it first overflows.
fn report_overflow(side: &str, forward_pass: &Reference, ids: &[u32], hint: &str) -> Result<Check> {
    let origin = forward_pass.first_overflow(ids)?;
    Ok(Check::failed(
        CheckName::Finite,
        format!("{side} gives NaN or infinite logits, first in {origin}"),
        hint,
    ))
}
