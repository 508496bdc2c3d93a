//! The check `eval`: the user's own cases, on the engine and on the release that it would replace.
//!
//! It is the only check that sees a fine-tune get worse, since the others compare a model only with itself.

pub mod cases;
pub mod evaluation;
mod scoring;

use enginery_model::{Problem, Result, counted};
use enginery_runtime::llama::{self, LlamaModel, OpenEngine};
use enginery_runtime::{KvCache, Load};

use self::cases::{Baseline, Eval, Metric};
use self::evaluation::{CaseScore, Evaluation};
use crate::check::{Check, CheckName, three_digits};
use crate::observer::ProgressObserver;
use crate::setup::{EngineUnderTest, GateSetup};
use crate::verdict::Verdict;

/// The check's detail names this many of the cases that got worse.
const MAX_NAMED_CASES: usize = 5;
const UNUSABLE_BASELINE_HINT: &str = "leave out `validate.eval` for one release";

/// The scores of all cases, or the problem that kept one from being scored. Such a problem fails the check, while an
/// engine that cannot be loaded is an error.
type Scores = Result<Vec<CaseScore>, Problem>;

/// Scores the engine and then the baseline. It takes the engine in order to free it before the baseline is loaded.
pub fn add_check(
    eval: &Eval,
    engine: EngineUnderTest,
    setup: &GateSetup,
    verdict: &mut Verdict,
    observer: &mut dyn ProgressObserver,
) -> Result<()> {
    observer.step("eval");
    let engine_count = if eval.baseline.is_some() { 2 } else { 1 };
    let total = (engine_count * eval.cases.len()) as u64;
    let mut scorer = EngineScorer { eval, setup, observer, done: 0, total };

    let engine_scores = match scorer.score(engine, setup.load.kv_cache)? {
        Ok(scores) => scores,
        Err(problem) => {
            let detail = format!("the engine cannot be scored: {problem}");
            verdict.add(Check::failed(CheckName::Eval, detail, &problem.hint));
            return Ok(());
        }
    };
    let mut baseline_scores = None;
    if let Some(baseline) = &eval.baseline {
        match scorer.score_baseline(baseline)? {
            Ok(scores) => baseline_scores = Some(scores),
            Err(problem) => {
                let detail = format!("the current release cannot be scored: {problem}");
                verdict.add(Check::failed(CheckName::Eval, detail, UNUSABLE_BASELINE_HINT));
                return Ok(());
            }
        }
    }

    let evaluation = Evaluation::new(eval, &engine_scores, baseline_scores.as_deref());
    verdict.add(check_regression(&evaluation, eval.max_regression));
    verdict.eval = Some(evaluation);
    Ok(())
}

/// Scores one engine after the other, and reports their joint progress in cases.
struct EngineScorer<'a> {
    eval: &'a Eval,
    setup: &'a GateSetup<'a>,
    observer: &'a mut dyn ProgressObserver,
    done: u64,
    total: u64,
}

impl EngineScorer<'_> {
    fn score(&mut self, engine: EngineUnderTest, kv_cache: KvCache) -> Result<Scores> {
        let served = self.setup.load;
        // The choice of flash attention was made for the served type of KV cache, and may not suit another.
        let flash_attention = if kv_cache == served.kv_cache { served.flash_attention } else { None };
        let load = Load { batch_size: 1, kv_cache, flash_attention, ..served };
        let backend = llama::create_backend(&engine.model, load, self.setup.threads)?;
        Ok(scoring::score_cases(self.eval, backend, engine.text, load, self.setup.limits, &mut || {
            self.done += 1;
            self.observer.progress(self.done, self.total);
        }))
    }

    fn score_baseline(&mut self, baseline: &Baseline) -> Result<Scores> {
        let OpenEngine { model, text } = LlamaModel::open(&baseline.folder, self.setup.devices, 1)?;
        if model.embedding().is_some() {
            return Ok(Err(Problem::new("it is an embedding model", UNUSABLE_BASELINE_HINT)));
        }
        self.score(EngineUnderTest { model, text }, baseline.kv_cache)
    }
}

fn check_regression(evaluation: &Evaluation, max_regression: f64) -> Check {
    let metric = if evaluation.metric == Metric::Loss { "the loss" } else { "the share of right replies" };
    let summary =
        format!("{metric} on {} is {}", counted(evaluation.cases, "case"), three_digits(evaluation.score));
    let (Some(baseline_score), Some(regression)) = (evaluation.baseline_score, evaluation.regression) else {
        return Check::passed(CheckName::Eval, format!("{summary}; there is no release to compare with"));
    };

    let subject = format!("{summary}, and the release's is {}: the regression", three_digits(baseline_score));
    let hint = "`enginery report JOB --latest` lists the cases that flipped; if the change is meant, raise `validate.eval.max_regression`";
    let mut check = Check::at_most(CheckName::Eval, &subject, regression, max_regression, hint);
    let worse_flips = evaluation.flipped.iter().filter(|flip| flip.worse);
    let worse_cases: Vec<&str> = worse_flips.take(MAX_NAMED_CASES).map(|flip| flip.case.as_str()).collect();
    if !worse_cases.is_empty() {
        check.detail += &format!(" (worse: {})", worse_cases.join(", "));
    }
    check
}
