//! Chooses each tensor's type for `weights: auto`: the best engine of a size, or the smallest that passes the gate.

use bytesize::ByteSize;
use enginery_artifact::AutoGoal;
use enginery_base::error::Result;
use enginery_compiler::allocate::allocate;
use enginery_compiler::calibrate::QuantizationLosses;
use enginery_compiler::gguf::{QuantizableTensor, TypeOverrides};
use enginery_gate::{CheckName, GateSetup, Limits, ProgressObserver, Skip};
use enginery_plan::MAX_SEARCH_ROUNDS;

use super::calibrated::CalibratedCompiler;
use super::staged::{EngineWriter, StagedEngine};
use crate::worker::progress::{WithoutSteps, log};

/// Each round aims at this share of the gate's limits.
const TARGET_USAGE: f64 = 0.9;
/// The last round aims at this share of the gate's limits if no engine has passed yet.
const SAFE_USAGE: f64 = 0.25;
/// An engine that passes and uses at least this share of the gate's limits ends the search.
const GOOD_USAGE: f64 = 0.8;
/// A measured share is taken to be within these bounds, so that the next target stays sensible.
const MIN_USAGE: f64 = 0.1;
const MAX_USAGE: f64 = 1e6;
/// An engine that fails the gate counts as using at least this share.
const FAILED_USAGE: f64 = 1.01;
/// The search leaves these checks to the full gate, which the chosen engine must pass afterwards.
const SKIPPED_CHECKS: [Skip; 6] =
    [Skip::Tokenizer, Skip::Conversion, Skip::Perplexity, Skip::Context, Skip::Generation, Skip::Speed];

pub fn compile_for_goal(
    compiler: &CalibratedCompiler,
    goal: &AutoGoal,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<StagedEngine> {
    let losses = &compiler.measure_sensitivity(observer)?;
    observer.step("calibrate");
    let fixed_types = &compiler.writer.opened.source.recipe.types;
    let blueprint = compiler.writer.blueprint(compiler.checkpoint, fixed_types)?;
    let matrices = blueprint.quantizable_tensors();
    let free_stacks: Vec<&QuantizableTensor> =
        matrices.iter().filter(|matrix| !fixed_types.contains_key(&matrix.name)).collect();
    let free_bytes: u64 = free_stacks.iter().map(|matrix| matrix.bytes(matrix.format)).sum();
    let allocator =
        TypeAllocator { free_stacks, fixed_types, fixed_bytes: blueprint.bytes() - free_bytes, losses };
    match goal {
        AutoGoal::Size(max_bytes) => {
            // A target loss of 0 is never reached, so only the size limits the choice.
            compiler.write_gguf(&allocator.allocate(*max_bytes, 0.0).types, Some(losses), observer)
        }
        AutoGoal::Gate(_) => smallest_passing(compiler, &allocator, setup, &mut WithoutSteps(observer)),
    }
}

struct TypeAllocator<'a> {
    /// The tensors whose type the spec leaves open.
    free_stacks: Vec<&'a QuantizableTensor>,
    fixed_types: &'a TypeOverrides,
    /// The size of the rest of the GGUF.
    fixed_bytes: u64,
    losses: &'a QuantizationLosses,
}

struct Allocation {
    types: TypeOverrides,
    /// The KL divergence that the sensitivity analysis predicts for the tensors whose type the spec leaves open.
    expected_loss: f64,
}

impl TypeAllocator<'_> {
    /// Gives the tensors wider types until the engine has `max_bytes`, or until the expected loss is down to
    /// `target_loss`.
    fn allocate(&self, max_bytes: u64, target_loss: f64) -> Allocation {
        let budget = max_bytes.saturating_sub(self.fixed_bytes);
        let formats = allocate(&self.free_stacks, self.losses, budget, target_loss);
        let mut allocation = Allocation { types: self.fixed_types.clone(), expected_loss: 0.0 };
        for (matrix, format) in self.free_stacks.iter().zip(formats) {
            allocation.types.insert(matrix.name.clone(), format);
            allocation.expected_loss += matrix.loss(self.losses, format);
        }
        allocation
    }
}

#[derive(Clone, Copy)]
struct Measurement {
    bytes: u64,
    /// The largest share of any of the gate's limits that the engine uses. Above 1, the engine fails the gate.
    usage: f64,
}

impl Measurement {
    fn fails(self) -> bool {
        self.usage > 1.0
    }

    /// Of engines that pass, the smaller is better. Until one passes, the one nearer to passing is.
    fn is_better_than(self, best: Self) -> bool {
        if best.fails() { self.usage < best.usage } else { !self.fails() && self.bytes < best.bytes }
    }
}

/// Searches for the smallest engine that passes the gate. The predicted losses are estimates, so each engine is
/// measured, and the measurement corrects the next target.
fn smallest_passing(
    compiler: &CalibratedCompiler,
    allocator: &TypeAllocator,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<StagedEngine> {
    let mut target_loss = TARGET_USAGE * setup.limits.max_kl;
    let mut tried = Vec::new();
    let mut best: Option<(StagedEngine, Measurement)> = None;
    while tried.len() < MAX_SEARCH_ROUNDS {
        let Allocation { types, expected_loss } = allocator.allocate(u64::MAX, target_loss);
        if tried.contains(&types) {
            break;
        }
        let staged = compiler.write_gguf(&types, Some(allocator.losses), observer)?;
        let measurement = measure(compiler.writer, &staged, setup, observer)?;
        let Measurement { bytes, usage } = measurement;
        log(format!("an engine of {} uses {:.0}% of the gate's limits", ByteSize(bytes), 100.0 * usage));
        if best.as_ref().is_none_or(|(_, best)| measurement.is_better_than(*best)) {
            best = Some((staged, measurement));
        }
        if (GOOD_USAGE..=1.0).contains(&usage) {
            break;
        }
        tried.push(types);
        let is_next_last = tried.len() + 1 == MAX_SEARCH_ROUNDS;
        let has_none_passed = best.as_ref().is_some_and(|(_, best)| best.fails());
        let next_usage = if is_next_last && has_none_passed { SAFE_USAGE } else { TARGET_USAGE };
        target_loss = expected_loss * next_usage / usage.max(MIN_USAGE);
    }
    let (staged, _) = best.expect("the first round always builds an engine");
    Ok(staged)
}

/// Gates a candidate on KL and top-1 alone.
fn measure(
    writer: &EngineWriter,
    staged: &StagedEngine,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<Measurement> {
    let mut limits = Limits { prompts: Vec::new(), ..setup.limits.clone() };
    limits.skip.extend(SKIPPED_CHECKS);
    let setup = GateSetup { engine: staged.staging.folder.path(), limits: &limits, eval: None, ..setup };
    let verdict = writer.opened.gate(setup, &writer.state.cache("reference")).run(observer)?;

    let mut usage: f64 = if verdict.passed { 0.0 } else { FAILED_USAGE };
    for check in &verdict.checks {
        let (Some(value), Some(limit)) = (check.value, check.limit) else { continue };
        match check.name {
            CheckName::Kl | CheckName::KlP99 => usage = usage.max(value / limit),
            // Disagreement on the top token grows with the square root of KL, so its share is squared to be comparable.
            CheckName::Top1 => usage = usage.max(((1.0 - value) / (1.0 - limit)).powi(2)),
            // So does the error of a score.
            CheckName::Scores => usage = usage.max((value / limit).powi(2)),
            _ => {}
        }
    }
    let bytes = staged.manifest.contents.bytes;
    Ok(Measurement { bytes, usage: usage.min(MAX_USAGE) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_that_passes_beats_any_that_fails_and_then_size_decides() {
        let engine = |bytes, usage| Measurement { bytes, usage };
        assert!(engine(900, 0.2).is_better_than(engine(100, 1.1)));
        assert!(engine(900, 1.1).is_better_than(engine(100, 1.5)));
        assert!(!engine(100, 1.1).is_better_than(engine(900, 0.2)));
        assert!(engine(500, 1.0).is_better_than(engine(900, 0.2)));
    }
}
