//! Measures which settings are quickest for one engine on this machine.

mod benchmark;

use std::sync::Arc;
use std::time::Instant;

use benchmark::{Benchmark, MEASURED_STEP_SIZES, MICRO_BATCHES, is_clearly_quicker};
use enginery_model::Problem;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Load;
use crate::llama::LlamaModel;

/// llama.cpp's kernels take the rows of a batch this many at a time.
const ROW_GROUP: usize = 4;
/// One more group of rows is assumed to cost at least this share of a step with one token.
const MIN_ROW_GROUP_COST: f64 = 0.2;
/// The machine counts as busy if the threads waited for a processor for more than this share of the time.
const MAX_WAITING_SHARE: f64 = 0.1;
/// Once fewer threads make a step slower by this factor, still fewer are not tried.
const MAX_THREAD_SLOWDOWN: f64 = 1.25;
/// A micro-batch is the most tokens in a step that reads prompts while replies wait. A smaller one stalls replies less,
/// so it is preferred unless it is slower by this factor.
const MAX_MICRO_BATCH_SLOWDOWN: f64 = 1.1;

/// The settings that are quickest for an engine on one machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tuning {
    pub threads: usize,
    /// Whether to use flash attention. It is null where the runtime chooses.
    pub flash_attention: Option<bool>,
    /// How many tokens a step has when it reads prompts while replies wait.
    pub micro_batch: usize,
    /// The time of a step with 1, 2, 3... tokens, as a multiple of the first.
    pub step_costs: Vec<f64>,
    /// The time of a step with one token. It is null if nothing was measured, as on a machine that was busy.
    pub step_seconds: Option<f64>,
}

impl Tuning {
    /// The settings to use without a measurement.
    pub fn unmeasured(threads: usize) -> Self {
        // Each further token is assumed to cost 0.4 of a step with one token.
        let step_costs =
            (0..MEASURED_STEP_SIZES).map(|extra_tokens| (10 + 4 * extra_tokens) as f64 / 10.0).collect();
        Self { threads, flash_attention: None, micro_batch: 64, step_costs, step_seconds: None }
    }

    /// The time of a step with this many tokens, as a multiple of a step with one. Steps beyond the measured sizes
    /// repeat the pattern of the last group of rows that was measured.
    pub(crate) fn step_cost(&self, tokens: usize) -> f32 {
        let costs = &self.step_costs;
        let measured = costs.len();
        if measured <= ROW_GROUP || tokens <= measured {
            return costs.get(tokens.max(1) - 1).map_or(tokens as f32, |cost| *cost as f32);
        }
        let extra_groups = (tokens - measured).div_ceil(ROW_GROUP);
        let group_cost = (costs[measured - 1] - costs[measured - 1 - ROW_GROUP]).max(MIN_ROW_GROUP_COST);
        (costs[tokens - ROW_GROUP * extra_groups - 1] + extra_groups as f64 * group_cost) as f32
    }

    /// Times the model, and blocks meanwhile. Other work on the machine would distort the times, so on a busy machine
    /// this returns the unmeasured settings.
    pub fn measure(model: &Arc<LlamaModel>, load: Load, threads: usize) -> Result<Self, Problem> {
        let start = Instant::now();
        let waited_before = seconds_waited_for_processor();

        let fixed_flash_attention = load.fixed_flash_attention();
        let mut flash_attention = fixed_flash_attention.unwrap_or(true);
        let mut benchmark =
            Benchmark::new(model, Load { flash_attention: Some(flash_attention), ..load }, threads)?;
        let seconds_per_prompt_token = benchmark.time_prefill()?;
        if fixed_flash_attention.is_none() {
            let mut without_flash =
                Benchmark::new(model, Load { flash_attention: Some(false), ..load }, threads)?;
            without_flash.fill_cache_quickly()?;
            if without_flash.is_always_quicker_than(&mut benchmark)? {
                benchmark = without_flash;
                flash_attention = false;
            }
        }

        let mut step_times = benchmark.time_all_step_sizes()?;
        let best_threads = quickest_thread_count(&mut benchmark, threads, &step_times)?;
        if best_threads != threads {
            benchmark.set_threads(best_threads);
            step_times = benchmark.time_all_step_sizes()?;
        }

        let waited = seconds_waited_for_processor() - waited_before;
        if waited > MAX_WAITING_SHARE * threads as f64 * start.elapsed().as_secs_f64() {
            return Ok(Self::unmeasured(threads));
        }
        let one_token = step_times[0];
        Ok(Self {
            threads: best_threads,
            flash_attention: Some(flash_attention),
            micro_batch: smallest_quick_micro_batch(seconds_per_prompt_token),
            step_costs: step_times
                .iter()
                .map(|seconds| (100.0 * seconds / one_token).round() / 100.0)
                .collect(),
            step_seconds: Some(one_token),
        })
    }
}

/// Finds the quickest number of threads. It compares `max_threads`, which gave `step_times`, with smaller counts, by
/// the summed time of the smallest and the largest step.
fn quickest_thread_count(
    benchmark: &mut Benchmark,
    max_threads: usize,
    step_times: &[f64; MEASURED_STEP_SIZES],
) -> Result<usize, Problem> {
    let mut best_threads = max_threads;
    let mut best_seconds = step_times[0] + step_times[MEASURED_STEP_SIZES - 1];
    let mut candidates = vec![max_threads * 3 / 4, max_threads / 2, max_threads / 4];
    candidates.dedup();
    candidates.retain(|threads| *threads > 0);
    for threads in candidates {
        benchmark.set_threads(threads);
        let one_token = benchmark.best_step_time(1)?;
        if one_token > MAX_THREAD_SLOWDOWN * step_times[0] {
            break;
        }
        let seconds = one_token + benchmark.best_step_time(MEASURED_STEP_SIZES)?;
        if is_clearly_quicker(seconds, best_seconds) {
            best_threads = threads;
            best_seconds = seconds;
        }
    }
    Ok(best_threads)
}

fn smallest_quick_micro_batch(seconds_per_token: [f64; MICRO_BATCHES.len()]) -> usize {
    let quickest = seconds_per_token.into_iter().fold(f64::INFINITY, f64::min);
    MICRO_BATCHES
        .into_iter()
        .zip(seconds_per_token)
        .filter(|(_, seconds)| *seconds <= MAX_MICRO_BATCH_SLOWDOWN * quickest)
        .map(|(size, _)| size)
        .min()
        .unwrap_or(MICRO_BATCHES[0])
}

/// For how long this process's threads have been ready to run without getting a processor. It is 0 except on Linux.
fn seconds_waited_for_processor() -> f64 {
    let Ok(threads) = std::fs::read_dir("/proc/self/task") else { return 0.0 };
    let nanoseconds = threads.flatten().filter_map(|thread| {
        let statistics = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        // The second field is the time that the thread has waited to run, in nanoseconds.
        statistics.split(' ').nth(1)?.parse::<f64>().ok()
    });
    nanoseconds.sum::<f64>() / 1e9
}

#[test]
fn the_cost_of_a_large_step_repeats_the_last_measured_group() {
    let tuning = Tuning { step_costs: vec![1.0, 2.0, 3.0, 1.5, 2.5, 3.5, 4.5, 3.0], ..Tuning::unmeasured(1) };
    assert_eq!([1, 8, 9, 12, 13].map(|tokens| tuning.step_cost(tokens)), [1.0, 3.0, 4.0, 4.5, 5.5]);
}
