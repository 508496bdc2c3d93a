//! The gate of an engine for another runtime. Its files are read back, and run rank by rank on the reference.
//!
//! Names, orders and splits are stated here a second time, on purpose: taken from the compiler, a mistake there would
//! cancel itself out.

mod hugging_face;
mod megatron;
mod ranks;
mod reach;
mod replies;
mod tensorrt;

use enginery_model::text::Text;
use enginery_model::{Description, Error, Files, Problem, Result};
use enginery_reference::Reference;
use serde_json::{Value, json};

use self::ranks::Ranks;
pub use self::replies::{Choices, Endpoint, Reply};
use crate::comparison::{self, Position};
use crate::rows::Decoded;
use crate::states::{self, Expected};
use crate::{
    Check, Corpus, Gate, Name, Observer, Ran, Skip, Trial, Verdict, activations, behaviour, fidelity,
};

/// The format of an engine's files, with what its runtime is told beside them.
pub enum Export {
    HuggingFace { tensor: usize, long_context: bool, applies_window: bool },
    TensorRt,
    Megatron { arguments: Vec<String> },
}

/// A verdict that still lacks what only the runtime can show.
pub struct Simulated<'a> {
    trial: Trial<'a>,
    verdict: Verdict,
    /// The engine's, once its files have been read.
    behaviour: Option<(Text, Choices)>,
}

impl Export {
    fn read(&self, trial: Trial) -> Result<Ranks> {
        let mut ranks = match self {
            Self::HuggingFace { tensor, long_context, .. } => {
                hugging_face::read(trial.engine, *tensor, *long_context)
            }
            Self::TensorRt => tensorrt::read(trial.engine),
            Self::Megatron { arguments } => megatron::read(trial.engine, arguments),
        }?;
        ranks.model = reach::as_served(&ranks.model);
        ranks.require_whole().map(|()| ranks)
    }

    /// Whether its runtime applies a sliding window.
    fn applies_window(&self) -> bool {
        matches!(self, Self::HuggingFace { applies_window: true, .. })
    }
}

impl<'a> Gate<'a> {
    /// Without a checkpoint, `gated` is the verdict on the same bytes where they were built.
    pub fn simulate(
        &self,
        export: &Export,
        gated: Option<&Verdict>,
        observer: &mut dyn Observer,
    ) -> Result<Simulated<'a>> {
        let trial = self.trial;
        let verdict =
            if self.checkpoint.is_some() { Verdict::new(trial.limits) } else { trial.carried(gated) };
        let mut simulated = Simulated { trial, verdict, behaviour: None };
        observer.step("weights");
        match export.read(trial) {
            Ok(ranks) => {
                simulated.behaviour = self.judge_ranks(export, &ranks, &mut simulated.verdict, observer)?
            }
            Err(Error::Problem(Problem { message, .. })) => {
                simulated.verdict.replace(Check::new(Name::Weights, false, message, ranks::HINT))
            }
            Err(error) => return Err(error),
        }
        let own = simulated.verdict.checks.iter_mut().filter(|check| check.ran == Ran::Runtime);
        own.for_each(|check| check.ran = Ran::Simulation);
        Ok(simulated)
    }

    fn judge_ranks(
        &self,
        export: &Export,
        ranks: &Ranks,
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<Option<(Text, Choices)>> {
        let Trial { engine, load, limits, .. } = self.trial;
        if let Some(checkpoint) = self.checkpoint {
            let wanted = reach::as_served(checkpoint.weights.description());
            let difference = difference(&ranks.model, &wanted, load.sequence_length);
            verdict.add(match difference.map_or_else(|| ranks.unequal_copy(), |found| Ok(Some(found)))? {
                Some(detail) => Check::new(Name::Weights, false, detail, ranks::HINT),
                None => (ranks as &dyn Decoded).check_against(
                    &ranks.expected(checkpoint.weights),
                    self.leeway,
                    observer,
                ),
            });
        }
        if verdict.has_failure() {
            return Ok(None);
        }
        if self.checkpoint.is_some() && limits.applies(Skip::Settings) {
            verdict.add(Check::new(Name::Settings, true, "the engine's settings are the checkpoint's", ""));
        }
        let text = Text::load(&Files::in_folder(engine)?, None)?.fitted(ranks.model.vocabulary);
        let corpus = Corpus::new(self.text.unwrap_or(&text), load, limits)?;
        if let Some(original) = self.text.filter(|_| limits.applies(Skip::Tokenizer)) {
            verdict.add(behaviour::tokenizer(original, &text, None, limits.text.as_deref())?);
        }
        observer.step("reference");
        let expected = Expected::compute(self, None, &corpus, observer)?;
        activations::judge(self, &corpus, verdict)?;

        observer.step("compare");
        let count = if self.checkpoint.is_some() { corpus.windows.len() } else { 1 };
        let windows: Vec<&[u32]> = corpus.windows[..count].iter().map(|window| &window.ids[..]).collect();
        let (simulation, mut states) = (Reference::probed(ranks, ranks), Vec::new());
        for group in windows.chunks(states::per_pass(&windows)) {
            let (before, layers) = (states.len(), ranks.model.layers);
            let mut progress = |done| {
                observer.progress((before * layers + group.len() * done) as u64, (count * layers) as u64)
            };
            states.extend(simulation.states(group, &mut progress)?);
        }
        let english = corpus.conversion();
        let logits = simulation.logits(&states[0][..english.len() * ranks.model.hidden])?;
        let choices = Choices::of(&logits, english);
        if let Some(known) = self.reference() {
            let reference = Reference::new(known.weights);
            let compare = |index: usize| -> Result<Vec<Position>> {
                let (theirs, ours) =
                    (reference.logits(&expected.original[index])?, simulation.logits(&states[index])?);
                Ok(comparison::positions(&theirs, &ours, windows[index]))
            };
            let positions = (0..count).map(compare).collect::<Result<Vec<_>>>()?;
            verdict.add(finite(&positions, &windows, [&reference, &simulation])?);
            if verdict.has_failed(Name::Finite) {
                return Ok(None);
            }
            if limits.applies(Skip::Perplexity) {
                fidelity::perplexity(&positions[0], true, limits, verdict);
            }
            let scored = positions.into_iter().zip(&corpus.windows).filter(|(_, window)| window.scored);
            fidelity::closeness(&scored.flat_map(|(all, _)| all).collect::<Vec<_>>(), self, verdict);
            corpus.note_reach(verdict);
            if let Some(short) = known.weights.description().short_rope_positions() {
                blame_long_factors(short, verdict);
            }
            if limits.applies(Skip::Context) {
                let check = reach::check(ranks, &text, load.sequence_length, export.applies_window())?;
                verdict.figures.reach = check.reach;
                verdict.add(check);
            }
        } else {
            let mut own = comparison::positions(&logits, &logits, english);
            // There is no checkpoint here that could be at fault.
            own.iter_mut().for_each(|position| position.reference_finite = true);
            verdict.add(finite(&[own], &[english], [&simulation; 2])?.reaching(english.len()));
        }
        Ok(Some((text, choices)))
    }
}

impl Simulated<'_> {
    pub fn has_failure(&self) -> bool {
        self.verdict.has_failure()
    }

    /// For a server that can only be asked later.
    pub fn choices(&self) -> Option<Choices> {
        self.behaviour.as_ref().map(|(_, choices)| choices.clone())
    }

    /// Without the runtime's server, the replies are simulated too.
    pub fn finish(
        mut self,
        export: &Export,
        server: Option<&dyn Endpoint>,
        observer: &mut dyn Observer,
    ) -> Result<Verdict> {
        let trial = self.trial;
        if let Some((text, choices)) = self.behaviour.as_ref().filter(|_| !self.verdict.has_failure()) {
            observer.step("generate");
            match server {
                Some(server) => replies::on_runtime(server, text, choices, trial, &mut self.verdict),
                None => replies::simulated(&export.read(trial)?, text, trial, &mut self.verdict),
            }
        }
        Ok(self.verdict.close(trial.limits))
    }
}

/// More bits would not help an engine whose runtime gives the gate's short texts LongRoPE's long factors.
fn blame_long_factors(short_positions: usize, verdict: &mut Verdict) {
    for check in &mut verdict.checks {
        if [Name::Kl, Name::KlP99, Name::Top1].contains(&check.name) && check.passed == Some(false) {
            check.hint = Some(format!(
                "past a `target.sequence_length` of {short_positions}, this runtime gives LongRoPE's long factors to \
                 short prompts too: lower it, or use the embedded runtime"
            ));
        }
    }
}

/// How the model that the engine's settings describe differs from the checkpoint's, within `length` tokens.
fn difference(read: &Description, original: &Description, length: usize) -> Option<String> {
    let [ours, theirs] = [read, original].map(|model| {
        let window = model.window.clone().filter(|window| window.size < length || window.rope_base.is_some());
        let repeats = read.kv_heads.is_multiple_of(original.kv_heads);
        json!(Description {
            family: "",
            window,
            kv_heads: if repeats { read.kv_heads } else { model.kv_heads },
            tied_head: read.tied_head && model.tied_head,
            ..model.clone()
        })
    });
    let differs = |(key, value): &(&String, &Value)| ours[key.as_str()] != **value;
    let (key, value) = theirs.as_object()?.iter().find(differs)?;
    Some(format!("the engine's settings give `{key}` as {}, but the checkpoint's as {value}", ours[key]))
}

fn finite(
    positions: &[Vec<Position>],
    windows: &[&[u32]],
    [reference, simulation]: [&Reference; 2],
) -> Result<Check> {
    let first =
        |is_finite: fn(&Position) -> bool| positions.iter().position(|all| !all.iter().all(is_finite));
    let (who, model, index, hint) = match (first(|one| one.reference_finite), first(|one| one.engine_finite))
    {
        (Some(index), _) => {
            ("the checkpoint itself", reference, index, "get it again, or go back to an earlier revision")
        }
        (_, Some(index)) => {
            ("the engine", simulation, index, "its activations overflow; set `target.dtype: bfloat16`")
        }
        _ => return Ok(Check::new(Name::Finite, true, "all logits are finite", "")),
    };
    let detail =
        format!("{who} gives NaN or infinite logits, first in {}", model.first_overflow(windows[index])?);
    Ok(Check::new(Name::Finite, false, detail, hint))
}
