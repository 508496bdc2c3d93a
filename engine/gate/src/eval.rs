//! The user's own cases, on the engine and on the release that it would replace. The other checks
//! compare a fine-tune only with itself.

use std::path::PathBuf;
use std::sync::Arc;

use enginery_model::text::{ChatEncoder, Date, Message, Text};
use enginery_model::{Problem, Result};
use enginery_runtime::llama::{self, Model};
use enginery_runtime::{Backend, KvCache, Load, Request, Server, Setup};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::behaviour::greedy;
use crate::comparison::loss;
use crate::fidelity::decode;
use crate::verdict::short;
use crate::{Check, Limits, Name, Observer, Trial, Verdict};

/// A report lists this many flipped cases, the worst first.
const MAX_FLIPS: usize = 100;
const REPLY_CHARACTERS: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Loss,
    Exact,
    Contains,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub id: String,
    pub chat: Option<String>,
    pub messages: Option<Vec<Message>>,
    pub prompt: Option<String>,
    pub expected: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Eval {
    pub cases: Vec<Case>,
    pub metric: Metric,
    pub max_regression: f64,
    pub max_new_tokens: u32,
    /// Without one, the cases are only scored.
    pub baseline: Option<Baseline>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Baseline {
    pub engine: String,
    pub sha256: String,
    pub folder: PathBuf,
    pub kv_cache: KvCache,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evaluation {
    pub metric: Metric,
    pub cases: usize,
    /// The share of right replies, or the loss in nats a token.
    pub score: f64,
    /// The engine that was the release.
    pub baseline: Option<String>,
    pub baseline_score: Option<f64>,
    /// How much worse the score is than the baseline's; negative if it is better.
    pub regression: Option<f64>,
    /// The cases that became wrong or right, or whose loss moved by more than the limit.
    pub flipped: Vec<Flip>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Flip {
    /// Its `id`, or its line.
    pub case: String,
    pub worse: bool,
    /// The start of the baseline's reply, or its loss.
    pub before: String,
    pub after: String,
}

/// How one engine did on one case.
#[derive(Clone)]
struct Score {
    /// 1 for a wrong reply, or the nats of `expected`.
    cost: f64,
    /// 1, or the tokens of `expected`.
    units: f64,
    reply: Option<String>,
}

/// Takes a case with its ids.
type Scorer<'a> = &'a mut dyn FnMut(&Case, Vec<u32>, Vec<u32>) -> Result<Score, Problem>;

impl Case {
    /// The prompt's ids, and those of `expected` where the metric reads them.
    pub fn ids(&self, encoder: &ChatEncoder<&Text>, metric: Metric) -> Result<(Vec<u32>, Vec<u32>), Problem> {
        let text = encoder.text();
        let prompt = match (&self.chat, &self.messages) {
            (Some(question), _) => encoder.served_ids(&[Message::new("user", question)], Date::Fixed),
            (_, Some(messages)) => encoder.served_ids(messages, Date::Fixed),
            _ => text.tokenizer.encode_prompt(self.prompt.as_deref().unwrap_or_default()),
        };
        Ok((
            prompt?,
            if metric == Metric::Loss { text.tokenizer.encode(&self.expected)? } else { Vec::new() },
        ))
    }
}

impl Eval {
    /// Takes the model, to free it before the baseline is loaded.
    pub(crate) fn judge(
        &self,
        (model, text): (Arc<Model>, Arc<Text>),
        Trial { load, threads, devices, limits, .. }: Trial,
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        observer.step("eval");
        let (mut done, total) = (0, self.cases.len() * (1 + usize::from(self.baseline.is_some())));
        let mut scores = |model: Arc<Model>, text, kv_cache| -> Result<_> {
            let flash_attention = load.flash_attention.filter(|_| kv_cache == load.kv_cache);
            let load = Load { batch_size: 1, kv_cache, flash_attention, ..load };
            let context = llama::backend(&model, load, threads)?;
            Ok(self.scores(context, text, load, limits, &mut || {
                done += 1;
                observer.progress(done, total as u64);
            }))
        };
        let failed = |who: &str, problem: Problem, hint: &str| {
            Check::new(Name::Eval, false, format!("{who} cannot be scored: {problem}"), hint)
        };
        let ours = match scores(model, text, load.kv_cache)? {
            Ok(ours) => ours,
            Err(problem) => {
                verdict.add(failed("the engine", problem.clone(), &problem.hint));
                return Ok(());
            }
        };
        let theirs = self.baseline.as_ref().map(|Baseline { folder, kv_cache, .. }| {
            let (model, text) = Model::open(folder, devices, 1)?;
            match model.embedding() {
                Some(_) => Ok(Err(Problem::new(
                    "it is an embedding model",
                    "leave out `validate.eval` for one release",
                ))),
                None => scores(model, text, *kv_cache),
            }
        });
        match theirs.transpose()?.transpose() {
            Ok(theirs) => {
                let evaluation = self.compare(&ours, theirs.as_deref());
                verdict.add(self.check(&evaluation));
                verdict.eval = Some(evaluation);
            }
            Err(problem) => {
                verdict.add(failed(
                    "the current release",
                    problem,
                    "leave out `validate.eval` for one release",
                ));
            }
        }
        Ok(())
    }

    fn scores(
        &self,
        mut context: Box<dyn Backend>,
        text: Arc<Text>,
        load: Load,
        limits: &Limits,
        done: &mut dyn FnMut(),
    ) -> Result<Vec<Score>, Problem> {
        let encoder = limits.chat_encoder(&text)?;
        let mut all = |score: Scorer| {
            let scores = self.cases.iter().map(|case| {
                let found = case
                    .ids(&encoder, self.metric)
                    .and_then(|(prompt, expected)| score(case, prompt, expected));
                done();
                found.map_err(|Problem { message, hint }| {
                    Problem::new(format!("{}: {message}", case.id), hint)
                })
            });
            scores.collect()
        };
        if self.metric == Metric::Loss {
            return all(&mut |_, prompt, expected| case_loss(&mut *context, &prompt, &expected, load));
        }
        // One at a time: other requests in a batch would shift the logits.
        let server = Server::start(context, None, text.clone(), Setup::plain(load))?;
        let scores = all(&mut |case, prompt, _| {
            let (reply, _) = server.generate(Request {
                is_chat: case.prompt.is_none(),
                ..greedy(prompt, self.max_new_tokens)
            })?;
            let right = match self.metric {
                Metric::Exact => reply.trim() == case.expected.trim(),
                _ => reply.contains(&case.expected),
            };
            Ok(Score { cost: f64::from(u8::from(!right)), units: 1.0, reply: Some(reply) })
        });
        server.stop();
        scores
    }

    /// Both losses are divided by the engine's tokens, so that another tokenizer does not move them.
    fn compare(&self, ours: &[Score], theirs: Option<&[Score]>) -> Evaluation {
        let units: f64 = ours.iter().map(|score| score.units).sum();
        let cost = |scores: &[Score]| scores.iter().map(|score| score.cost).sum::<f64>();
        let is_loss = self.metric == Metric::Loss;
        let score = |scores| if is_loss { cost(scores) / units } else { (units - cost(scores)) / units };
        let mut flips = Vec::new();
        for ((case, ours), theirs) in self.cases.iter().zip(ours).zip(theirs.unwrap_or_default()) {
            let shown = |score: &Score| match &score.reply {
                Some(reply) => reply.chars().take(REPLY_CHARACTERS).collect(),
                None => short(score.cost / ours.units),
            };
            let change = (ours.cost - theirs.cost) / ours.units;
            if change.abs() > if is_loss { self.max_regression } else { 0.0 } {
                let flip = Flip {
                    case: case.id.clone(),
                    worse: change > 0.0,
                    before: shown(theirs),
                    after: shown(ours),
                };
                flips.push((change, flip));
            }
        }
        flips.sort_by(|a, b| b.0.total_cmp(&a.0));
        Evaluation {
            metric: self.metric,
            cases: ours.len(),
            score: score(ours),
            baseline: self.baseline.as_ref().map(|baseline| baseline.engine.clone()),
            baseline_score: theirs.map(score),
            regression: theirs.map(|theirs| (cost(ours) - cost(theirs)) / units),
            flipped: flips.into_iter().take(MAX_FLIPS).map(|(_, flip)| flip).collect(),
        }
    }

    fn check(&self, found: &Evaluation) -> Check {
        let what = if self.metric == Metric::Loss { "the loss" } else { "the share of right replies" };
        let scored = format!("{what} on {} cases is {}", found.cases, short(found.score));
        let Some((before, regression)) = found.baseline_score.zip(found.regression) else {
            return Check::new(
                Name::Eval,
                true,
                format!("{scored}; there is no release to compare with"),
                "",
            );
        };
        let what = format!("{scored}, and the release's is {}: the regression", short(before));
        let hint = "`enginery report JOB --latest` lists the cases that flipped; if the change is meant, raise `validate.eval.max_regression`";
        let mut check = Check::at_most(Name::Eval, &what, regression, self.max_regression, hint);
        let worse: Vec<&str> =
            found.flipped.iter().filter(|flip| flip.worse).take(5).map(|flip| &*flip.case).collect();
        if !worse.is_empty() {
            check.detail += &format!(" (worse: {})", worse.join(", "));
        }
        check
    }
}

fn case_loss(
    context: &mut dyn Backend,
    prompt: &[u32],
    expected: &[u32],
    load: Load,
) -> Result<Score, Problem> {
    let ids = [prompt, expected].concat();
    if prompt.is_empty() || expected.is_empty() || ids.len() > load.sequence_length {
        let message = format!("the case has {} tokens, and the limit is {}", ids.len(), load.sequence_length);
        return Err(Problem::new(message, "change it, or raise `target.sequence_length`"));
    }
    let mut cost = 0.0;
    decode(context, &ids[..ids.len() - 1], prompt.len() - 1, &mut |position, logits| {
        cost += loss(logits, ids[position + 1]);
    })?;
    if !cost.is_finite() {
        return Err(Problem::new(
            "its loss is NaN or infinite",
            "try `weights: bfloat16` with `kv_cache: float32`",
        ));
    }
    Ok(Score { cost, units: expected.len() as f64, reply: None })
}
