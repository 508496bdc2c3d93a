//! The check `context`: is the engine still the model at the last positions that are served?
//!
//! Where it can, the reference runs the engine's own rounded weights under the model's settings. What is left of the
//! difference is then as small at four bits as at eight.

use std::sync::Arc;

use enginery_model::text::Text;
use enginery_model::{Result, Weights};
use enginery_reference::Reference;
use enginery_runtime::llama::Model;
use enginery_runtime::{KvCache, Load};

use crate::comparison::{self, Position, mean_kl};
use crate::corpus::ENGLISH;
use crate::engine_file::EngineFile;
use crate::spread::{self, Bridge, SpreadText};
use crate::stored::ReadBack;
use crate::verdict::short;
use crate::{Check, Name, Trial, Verdict, damage, vectors};

/// A text with gaps is noisier than a plain one. Its KL may be so many times the limit of `conversion`, or so many
/// times a KL that rounding alone is seen to cause, whichever is more.
const TIMES_CONVERSION_LIMIT: f64 = 2.0;
const TIMES_NOISE: f64 = 4.0;
/// Rotary angles are products in float32, so two sound programs drift apart as positions grow. This is the KL that is
/// allowed for that at so many positions; it grows with their square.
const ANGLE_KL: f64 = 0.0002;
const ANGLE_POSITIONS: f64 = 131_072.0;
/// Past the positions that a model has learned, its perplexity grows far more than this.
const MAX_PERPLEXITY_GROWTH: f64 = 4.0;
/// For an embedding model, against the reference with the engine's rounded weights.
const MIN_COSINE: f64 = 0.99;

const SHORTEN: &str = "lower `target.sequence_length`";

/// What the engine is compared with.
#[derive(Clone, Copy)]
pub enum Oracle<'a> {
    Rounded(&'a ReadBack<'a>),
    /// For a ready GGUF whose tensors are not laid out as the reference reads them.
    Original(&'a dyn Weights),
}

impl<'a> Oracle<'a> {
    fn reference(self) -> Reference<'a> {
        match self {
            Self::Rounded(weights) => Reference::simulating(weights),
            Self::Original(weights) => Reference::new(weights),
        }
    }

    fn weights(self) -> &'a dyn Weights {
        match self {
            Self::Rounded(weights) => weights,
            Self::Original(weights) => weights,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Rounded(_) => "the reference with the same rounded weights",
            Self::Original(_) => "the reference",
        }
    }
}

/// A text, with the reference's last hidden states for it.
struct Sample {
    text: SpreadText,
    states: Vec<f32>,
}

/// The reference's part of the check, which is done before the engine is loaded.
pub struct Comparison<'a> {
    oracle: Oracle<'a>,
    /// A text without gaps, unless `conversion` gives the figure of one.
    plain: Option<Sample>,
    spread: Vec<Sample>,
    /// An embedding model has one text, with its vector, in place of those.
    last_text: Option<(LastText, Vec<f32>)>,
}

/// The lengths that texts must span: the served one, and before it the longest that gets LongRoPE's short factors.
fn lengths(served: usize, short_rope_positions: Option<usize>, soft_prompt: usize) -> Vec<usize> {
    match short_rope_positions.map(|positions| positions.saturating_sub(soft_prompt)) {
        Some(short) if (2..served).contains(&short) => vec![short, served],
        _ => vec![served],
    }
}

impl<'a> Comparison<'a> {
    pub fn prepare(oracle: Oracle<'a>, text: &Text, served: usize, has_conversion: bool) -> Result<Self> {
        let model = oracle.weights().description();
        let mut comparison = Self { oracle, plain: None, spread: Vec::new(), last_text: None };
        if model.embedding.is_some() {
            let last = LastText::new(text, served)?;
            let positions: Vec<usize> = (last.start..served).collect();
            let states = oracle.reference().at(&positions).states(&[&last.ids], &mut |_| ())?.concat();
            comparison.last_text = Some((last, oracle.reference().vector(&states)));
            return Ok(comparison);
        }
        let sample = |text: SpreadText| -> Result<Sample> {
            Ok(Sample { states: text.states(oracle.reference())?, text })
        };
        let lengths = lengths(served, model.short_rope_positions(), model.soft_prompt);
        if !has_conversion {
            comparison.plain = Some(sample(SpreadText::plain(text, lengths[0])?)?);
        }
        for length in lengths {
            comparison.spread.push(sample(SpreadText::new(text, length)?)?);
        }
        Ok(comparison)
    }

    pub fn judge(&self, trial: &Trial, model: &Arc<Model>, verdict: &mut Verdict) -> Result<()> {
        let check = match &self.last_text {
            Some((text, vector)) => self.judge_vector(trial, model, text, vector)?,
            None => self.judge_logits(trial, model, verdict)?,
        };
        verdict.figures.reach = check.reach;
        verdict.add(check);
        Ok(())
    }

    fn judge_logits(&self, trial: &Trial, model: &Arc<Model>, verdict: &Verdict) -> Result<Check> {
        let kl = |sample: &Sample, kv_cache: KvCache| -> Result<f64> {
            let ours =
                sample.text.logits(model, Load { kv_cache, ..trial.load }, trial.threads, Bridge::Hidden)?;
            let theirs = self.oracle.reference().logits(&sample.states)?;
            Ok(mean_kl(&comparison::positions(&theirs, &ours, &sample.text.ids)))
        };
        // A coarse cache is a choice, and its noise would hide a fault. So it has a run and a limit of its own.
        let served_cache = trial.load.kv_cache;
        let fine_cache = if served_cache.is_quantized() { KvCache::Float16 } else { served_cache };
        let plain_kl = match &self.plain {
            Some(sample) => kl(sample, fine_cache)?,
            None => verdict.value(Name::Conversion).unwrap_or(0.0),
        };
        let usual = (TIMES_CONVERSION_LIMIT * trial.limits.max_conversion_kl).max(TIMES_NOISE * plain_kl);
        let measure = |sample: &Sample, kv_cache: KvCache| -> Result<Check> {
            let length = sample.text.length();
            let found = kl(sample, kv_cache)?;
            let mut limit = usual + ANGLE_KL * (length as f64 / ANGLE_POSITIONS).powi(2);
            let mut hint = format!(
                "the runtime's sliding window or rotary scaling is not the model's: {SHORTEN}, or report it"
            );
            if kv_cache.is_quantized() {
                limit += TIMES_NOISE * trial.limits.max_kl;
                hint = format!("use more bits in `quantization.kv_cache`, or {SHORTEN}");
            }
            // That takes another pass, which few sound engines need.
            if found > limit {
                limit = limit.max(TIMES_NOISE * self.noise(sample, trial)?);
            }
            let limit = (limit * 1e5).round() / 1e5;
            let what = format!(
                "on {} tokens spread over {length} positions, with the {kv_cache} KV cache, mean KL from {}",
                sample.text.ids.len(),
                self.oracle.name()
            );
            Ok(Check::at_most(Name::Context, &what, found, limit, &hint).reaching(length))
        };
        let mut checks = Vec::new();
        for sample in self.spread.iter().rev() {
            checks.push(measure(sample, fine_cache)?);
            if served_cache != fine_cache {
                checks.push(measure(sample, served_cache)?);
            }
        }
        Ok(first_failure_or_first(checks))
    }

    /// The KL that rounding alone causes on this text. Gaps confuse some models, which then magnify every rounding.
    /// The runtime has no part in the figure, so its faults cannot raise it.
    fn noise(&self, sample: &Sample, trial: &Trial) -> Result<f64> {
        let Oracle::Rounded(weights) = self.oracle else { return Ok(trial.limits.max_kl) };
        let exact = Reference::new(weights).logits(&sample.text.states(Reference::new(weights))?)?;
        let rounded = self.oracle.reference().logits(&sample.states)?;
        Ok(mean_kl(&comparison::positions(&exact, &rounded, &sample.text.ids)))
    }

    fn judge_vector(
        &self,
        trial: &Trial,
        model: &Arc<Model>,
        text: &LastText,
        theirs: &[f32],
    ) -> Result<Check> {
        let limit = match self.oracle {
            Oracle::Rounded(_) => MIN_COSINE,
            Oracle::Original(_) => trial.limits.min_cosine.unwrap_or(MIN_COSINE).min(MIN_COSINE),
        };
        let cosine = vectors::likeness(&text.vector(trial, model)?, theirs);
        let what = format!("{text}, the cosine similarity with {}", self.oracle.name());
        let hint = format!("the runtime's last positions are not the model's: {SHORTEN}, or report it");
        Ok(Check::at_least(Name::Context, &what, cosine, limit, &hint).reaching(text.end()))
    }
}

fn first_failure_or_first(mut checks: Vec<Check>) -> Check {
    let index = checks.iter().position(|check| check.passed == Some(false)).unwrap_or(0);
    checks.swap_remove(index)
}

/// An embedding model sees a text in one step, which can have no gaps. So its text lies at the last positions.
struct LastText {
    ids: Vec<u32>,
    start: usize,
}

impl LastText {
    fn new(text: &Text, served: usize) -> Result<Self> {
        let mut ids = text.tokenizer.encode_whole(ENGLISH, served.min(spread::TOKENS))?;
        ids.truncate(served);
        Ok(Self { start: served - ids.len(), ids })
    }

    fn end(&self) -> usize {
        self.start + self.ids.len()
    }

    fn vector(&self, trial: &Trial, model: &Arc<Model>) -> Result<Vec<f32>> {
        let mut embedder = vectors::embedder(trial, model)?;
        Ok(embedder.step_from(self.start, std::slice::from_ref(&self.ids))?.concat())
    }
}

impl std::fmt::Display for LastText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "for a text at the last {} of {} positions", self.ids.len(), self.end())
    }
}

/// What can be seen of an engine with nothing to compare it with.
pub struct Unaided<'a> {
    pub trial: &'a Trial<'a>,
    pub file: &'a EngineFile,
    pub model: &'a Arc<Model>,
    pub text: &'a Text,
}

impl Unaided<'_> {
    fn scores(&self, text: &SpreadText) -> Result<Vec<Position>> {
        let logits = text.logits(self.model, self.trial.load, self.trial.threads, Bridge::Kept)?;
        Ok(comparison::positions(&logits, &logits, &text.ids))
    }

    /// The check `finite`, on a short text.
    pub fn finite(&self) -> Result<Check> {
        let length = self.trial.load.sequence_length.min(spread::TOKENS);
        let (what, is_finite) = if self.trial.limits.min_cosine.is_some() {
            let vector = LastText::new(self.text, length)?.vector(self.trial, self.model)?;
            ("vectors", vector.iter().all(|value| value.is_finite()))
        } else {
            let text = SpreadText::plain(self.text, length)?;
            ("logits", self.scores(&text)?.iter().all(|score| score.engine_finite))
        };
        let detail = match is_finite {
            true => format!("all {what} are finite"),
            false => format!("the engine gives NaN or infinite {what}"),
        };
        let hint = "its activations overflow on this machine; take an engine with a wider type or KV cache";
        Ok(Check::new(Name::Finite, is_finite, detail, hint).reaching(length))
    }

    /// The check `context`.
    pub fn context(&self) -> Result<Check> {
        let served = self.file.served_length(self.trial);
        if self.trial.limits.min_cosine.is_some() {
            let text = LastText::new(self.text, served)?;
            let is_finite = text.vector(self.trial, self.model)?.iter().all(|value| value.is_finite());
            let found = if is_finite { "finite" } else { "NaN or infinite" };
            let detail = format!("{text}, the vector is {found}; it was compared with no reference");
            return Ok(Check::new(Name::Context, is_finite, detail, SHORTEN).reaching(served));
        }
        if self.model.is_recurrent() {
            return Ok(Check::skipped(Name::Context, "recurrent layers cannot skip positions"));
        }
        let summary = &self.file.summary;
        let room = self.model.positions().saturating_sub(summary.soft_prompt);
        if served > room {
            let detail =
                format!("the runtime does not apply the sliding window, so only {room} positions are right");
            let hint = format!("set `target.sequence_length` to {room} or less");
            return Ok(Check::new(Name::Context, false, detail, &hint));
        }
        let lengths = lengths(served, summary.short_rope_positions, summary.soft_prompt);
        let plain = SpreadText::plain(self.text, lengths[0])?;
        let plain_perplexity = plain.perplexity(&self.scores(&plain)?);
        let mut checks = Vec::new();
        for length in lengths.into_iter().rev() {
            checks.push(self.perplexity_growth(length, plain_perplexity)?.reaching(length));
        }
        Ok(first_failure_or_first(checks))
    }

    fn perplexity_growth(&self, length: usize, plain_perplexity: f64) -> Result<Check> {
        let text = SpreadText::new(self.text, length)?;
        let scores = self.scores(&text)?;
        let place = format!("on {} tokens spread over {length} positions", text.ids.len());
        let hint = format!("the model does not hold up at this length: {SHORTEN}");
        if !scores.iter().all(|score| score.engine_finite) {
            return Ok(Check::new(
                Name::Context,
                false,
                format!("{place}, logits are NaN or infinite"),
                &hint,
            ));
        }
        // Such a model has never seen a position without those before it. Its table ends where its training did.
        if self.file.data.tensor(damage::POSITIONS).is_ok() {
            let detail = format!("with no reference, {place}, logits are finite");
            return Ok(Check::new(Name::Context, true, detail, ""));
        }
        let perplexity = text.perplexity(&scores);
        let what = format!(
            "with no reference, {place}, logits are finite, and perplexity goes from {} to {}: its growth",
            short(plain_perplexity),
            short(perplexity)
        );
        Ok(Check::at_most(Name::Context, &what, perplexity / plain_perplexity, MAX_PERPLEXITY_GROWTH, &hint))
    }
}
