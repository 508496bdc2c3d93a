//! The gate of an engine that was built elsewhere.
//!
//! The checks that need the checkpoint are carried over from the engine's report. The others run again here.

use enginery_model::Result;

use crate::check::{Check, CheckName, Ran};
use crate::context::without_reference;
use crate::engine_file::EngineFile;
use crate::limits::{Limits, Skip};
use crate::observer::ProgressObserver;
use crate::setup::{GateSetup, TunedEngine};
use crate::verdict::{Figures, Verdict};
use crate::{damage, serving};

/// These checks need the checkpoint or the reference, so they are taken from the machine that built the engine.
const CARRIED_CHECKS: [CheckName; 12] = [
    CheckName::Weights,
    CheckName::Tokenizer,
    CheckName::Settings,
    CheckName::Conversion,
    CheckName::Perplexity,
    CheckName::Context,
    CheckName::Kl,
    CheckName::KlP99,
    CheckName::Top1,
    CheckName::Cosine,
    CheckName::Scores,
    CheckName::Order,
];

/// What is known of an engine that was built elsewhere.
#[derive(Clone, Copy)]
pub struct AdoptedEngine<'a> {
    /// The verdict on the same bytes where they were built. Its figures must meet the limits that apply here.
    pub verdict: Option<&'a Verdict>,
    /// False for a ready GGUF, whose weights were never compared with a checkpoint.
    pub is_compiled: bool,
}

impl GateSetup<'_> {
    /// Runs the checks that need no checkpoint, and carries the others over from the engine's own verdict.
    pub fn adopt(
        &self,
        adopted: AdoptedEngine,
        tuned: TunedEngine,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Verdict> {
        let setup = self.with_tuning(&tuned);
        let mut verdict = carry_over_verdict(adopted.verdict, self.limits);
        let file = EngineFile::open(self.engine)?;

        // Gates that predate the check `context` searched a ready GGUF's weights only for NaN. So a verdict without
        // that check means that the full scan for damage must still run.
        let was_scanned = adopted.verdict.is_some_and(|earlier| earlier.has(CheckName::Context));
        if !adopted.is_compiled && !was_scanned {
            observer.step("weights");
            let check = damage::check(&file, None, observer)?;
            if check.has_failed() {
                verdict.replace(check);
                return Ok(verdict.finalize(self.limits));
            }
        }

        observer.step("generate");
        let engine = self.load_engine(tuned)?;
        verdict.add(without_reference::check_finite(&setup, &engine)?);

        let proven_length = verdict.find(CheckName::Context).and_then(|check| check.reach).unwrap_or(0);
        if self.limits.applies(Skip::Context) && proven_length < file.served_length(self) {
            let mut check = without_reference::check_context(&setup, &file, &engine)?;
            if let Some(compared) = verdict.figures.reach {
                check.detail +=
                    &format!("; its own gate compared it with the reference up to {compared} positions");
            }
            verdict.replace(check);
        }
        serving::add_checks(&setup, engine, &mut verdict, observer)?;
        Ok(verdict.finalize(self.limits))
    }
}

/// Starts a verdict with the checks and figures of the `earlier` one, which was reached where the engine was built.
pub(crate) fn carry_over_verdict(earlier: Option<&Verdict>, limits: &Limits) -> Verdict {
    let mut verdict = Verdict::new(limits);
    let Some(earlier) = earlier else {
        verdict.skip_missing(&CARRIED_CHECKS, "no report came with the engine");
        return verdict;
    };
    for name in CARRIED_CHECKS {
        // The verdict has a check already if `validate.skip` names it.
        if verdict.has(name) {
            continue;
        }
        verdict.add(match earlier.find(name) {
            Some(check) => carry_over_check(check, limits),
            None => Check::skipped(name, "the gate that the engine passed had no such check"),
        });
    }
    // Only some checkpoints have this check, so it is not reported as skipped where it is absent.
    if let Some(check) = earlier.find(CheckName::Activations) {
        verdict.add(carry_over_check(check, limits));
    }
    verdict.figures = Figures { tokens_per_second: None, ..earlier.figures.clone() };
    verdict
}

/// Copies a check that ran elsewhere. If another limit applies here, its value is compared with that.
fn carry_over_check(check: &Check, limits: &Limits) -> Check {
    if check.ran == Ran::Skipped {
        return Check::skipped(check.name, "skipped where the engine was built");
    }
    let local_limit = match check.name {
        CheckName::Kl => Some(limits.max_kl),
        CheckName::KlP99 => Some(limits.max_kl_p99),
        CheckName::Top1 => Some(limits.min_top1),
        CheckName::Perplexity => limits.max_perplexity,
        CheckName::Cosine => limits.min_cosine,
        CheckName::Scores => limits.max_score_error,
        CheckName::Order => limits.min_order,
        _ => None,
    };
    let carried = match (check.value, local_limit) {
        (Some(value), Some(limit)) if local_limit != check.limit => {
            let subject = "the figure of the engine's own gate";
            let hint = "pin an engine with more bits, or loosen the limit in `validate`";
            match check.name {
                CheckName::Top1 | CheckName::Cosine | CheckName::Order => {
                    Check::at_least(check.name, subject, value, limit, hint)
                }
                _ => Check::at_most(check.name, subject, value, limit, hint),
            }
        }
        _ => check.clone(),
    };
    Check { ran: Ran::Elsewhere, ..carried }
}

#[cfg(test)]
mod tests {
    use enginery_runtime::KvCache;

    use super::*;

    #[test]
    fn a_figure_from_elsewhere_must_meet_the_local_limit() {
        let limits = Limits::defaults(&Default::default(), 8, KvCache::Float16);
        let mut earlier = Verdict::default();
        earlier.add(Check::at_most(CheckName::Kl, "KL", 0.1, 0.45, ""));
        earlier.add(Check::at_least(CheckName::Top1, "top-1", 0.95, 0.62, ""));

        let verdict = carry_over_verdict(Some(&earlier), &limits);
        assert!(verdict.has_failed(CheckName::Kl));
        let top1 = verdict.find(CheckName::Top1).unwrap();
        assert_eq!((top1.passed, top1.limit, top1.ran), (Some(true), Some(0.9), Ran::Elsewhere));
        assert_eq!(verdict.find(CheckName::Context).unwrap().ran, Ran::Skipped);
    }
}
