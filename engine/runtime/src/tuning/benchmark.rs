//! Times single steps of a model.

use std::sync::Arc;
use std::time::Instant;

use enginery_model::Problem;

use crate::llama::{LlamaContext, LlamaModel};
use crate::{Backend, BatchEntry, Load};

/// The sizes of the steps in which the benchmark's prompt is read. Each is a micro-batch that could be chosen.
pub const MICRO_BATCHES: [usize; 3] = [128, 64, 32];
/// Steps of 1 up to this many tokens are timed.
pub const MEASURED_STEP_SIZES: usize = 8;
const REPEATS: usize = 3;
const MAX_SLOTS: usize = 4;
const SEQUENCE_LENGTH: usize = 256;

/// Whether a time beats the baseline by more than noise, which is taken to be 4% plus a millisecond. Within that
/// margin, the caller keeps the default setting.
pub fn is_clearly_quicker(seconds: f64, baseline: f64) -> bool {
    1.04 * seconds + 1e-3 < baseline
}

#[derive(Clone, Copy, PartialEq)]
enum StepKind {
    /// The step computes no logits.
    Prefill,
    /// The step computes logits for every token.
    Decode,
}

/// A context in which a few slots hold a short prompt.
pub struct Benchmark {
    context: LlamaContext,
    vocabulary_size: usize,
    slots: usize,
    /// The position at which the next timed step starts.
    prompt_length: usize,
    is_offloaded: bool,
}

impl Benchmark {
    pub fn new(model: &Arc<LlamaModel>, load: Load, threads: usize) -> Result<Self, Problem> {
        let slots = load.batch_size.min(MAX_SLOTS);
        let load = Load { batch_size: slots, sequence_length: SEQUENCE_LENGTH, ..load };
        let context = LlamaContext::new(model, load, threads)?;
        // llama.cpp aborts past the last learned position.
        if context.capabilities().max_positions < 2 * MEASURED_STEP_SIZES {
            return Err(Problem::new(
                "the model has too few positions to be tuned",
                "skip the check `speed`",
            ));
        }
        let mut benchmark = Self {
            context,
            vocabulary_size: model.vocabulary_size(),
            slots,
            prompt_length: 0,
            is_offloaded: model.is_offloaded,
        };
        // The first step reads the weights from disk, so its time is not used.
        benchmark.run_step(1, MEASURED_STEP_SIZES, StepKind::Prefill)?;
        benchmark.context.clear_slot(0);
        Ok(benchmark)
    }

    pub fn set_threads(&mut self, threads: usize) {
        self.context.set_threads(threads);
    }

    /// The micro-batches, scaled down to what the model and the context can hold.
    fn prefill_step_sizes(&self) -> [usize; MICRO_BATCHES.len()] {
        let total: usize = MICRO_BATCHES.iter().sum();
        let available =
            self.context.capabilities().max_positions.saturating_sub(MEASURED_STEP_SIZES).min(total);
        MICRO_BATCHES.map(|size| (size * available / total).clamp(1, self.context.max_entries()))
    }

    /// Reads the prompt, and returns the seconds per token for each micro-batch.
    pub fn time_prefill(&mut self) -> Result<[f64; MICRO_BATCHES.len()], Problem> {
        let mut seconds_per_token = [0.0; MICRO_BATCHES.len()];
        for (seconds, size) in seconds_per_token.iter_mut().zip(self.prefill_step_sizes()) {
            *seconds = self.run_step(1, size, StepKind::Prefill)? / size as f64;
            self.prompt_length += size;
        }
        self.copy_first_slot(1);
        Ok(seconds_per_token)
    }

    /// Fills as many cells as [`Self::time_prefill`] does, with copies of one small step where that is possible.
    /// Attention's time depends on the number of cells, and not on what they hold.
    pub fn fill_cache_quickly(&mut self) -> Result<(), Problem> {
        let sizes @ [.., smallest] = self.prefill_step_sizes();
        let total: usize = sizes.iter().sum();
        if self.is_offloaded || !self.can_save_cells() {
            self.time_prefill()?;
            return Ok(());
        }
        self.run_step(1, smallest, StepKind::Prefill)?;
        self.prompt_length = smallest;
        self.copy_first_slot(total / smallest);
        Ok(())
    }

    /// Whether a slot's saved cells are all that another slot needs in order to go on from them.
    fn can_save_cells(&self) -> bool {
        let capabilities = self.context.capabilities();
        capabilities.is_pooled && !capabilities.has_state()
    }

    /// Leaves this many copies of the first slot's cells in each slot. The benchmark stops using the slots that cannot
    /// get these copies.
    fn copy_first_slot(&mut self, copies: usize) {
        let capabilities = self.context.capabilities();
        // Without flash attention, llama.cpp restores each channel of each layer by itself. That takes minutes on a
        // shared GPU, so the slots share their cells there.
        if capabilities.is_pooled && (self.is_offloaded || capabilities.has_state()) {
            for slot in 1..self.slots {
                self.context.copy_slot(0, slot);
            }
            return;
        }
        let saved = if self.can_save_cells() { self.context.save(0, 0..self.prompt_length) } else { None };
        let Some(saved) = saved else {
            self.slots = 1;
            return;
        };
        for slot in 0..self.slots {
            let missing_copies = if slot == 0 { copies - 1 } else { copies };
            for _ in 0..missing_copies {
                if !self.context.restore(slot, &saved) {
                    self.slots = slot.max(1);
                    return;
                }
            }
        }
    }

    /// Decodes `tokens` tokens in each of the first `slots` slots, and returns the seconds that this took.
    fn run_step(&mut self, slots: usize, tokens: usize, kind: StepKind) -> Result<f64, Problem> {
        let mut entries = Vec::new();
        for slot in 0..slots {
            for position in self.prompt_length..self.prompt_length + tokens {
                // Two primes scatter the tokens, so that they reach different experts.
                let token = ((position + 1) * 7919 + slot * 104_729) % self.vocabulary_size.min(8192);
                entries.push(BatchEntry {
                    token: token as u32,
                    position,
                    slot,
                    wants_logits: kind == StepKind::Decode,
                });
            }
        }
        let start = Instant::now();
        self.context.decode(&entries)?;
        self.context.synchronize();
        Ok(start.elapsed().as_secs_f64())
    }

    /// Rewinds all slots to the end of the prompt, and times one step from there.
    fn time_step(&mut self, slots: usize, tokens: usize) -> Result<f64, Problem> {
        let length = self.prompt_length;
        // Rewinding a recurrent state would take longer than the step that is timed.
        let is_rewound = !self.context.capabilities().is_recurrent
            && (0..self.slots).all(|slot| self.context.truncate(slot, length) == length);
        if !is_rewound {
            self.prompt_length = 0;
            for slot in 0..self.slots {
                self.context.clear_slot(slot);
            }
        }
        self.run_step(slots, tokens, StepKind::Decode)
    }

    /// The shortest of several times for a step with this many tokens in one slot.
    pub fn best_step_time(&mut self, tokens: usize) -> Result<f64, Problem> {
        let mut best = f64::INFINITY;
        for _ in 0..REPEATS {
            best = best.min(self.time_step(1, tokens)?);
        }
        Ok(best)
    }

    /// Whether this context beats `baseline`, in steps for one reply and for several. Every repeat must be quicker, so
    /// that one slow moment of the machine cannot decide the result.
    pub fn is_always_quicker_than(&mut self, baseline: &mut Self) -> Result<bool, Problem> {
        for slots in [1, self.slots.min(baseline.slots)].repeat(REPEATS) {
            if !is_clearly_quicker(self.time_step(slots, 1)?, baseline.time_step(slots, 1)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The shortest time for each step size. The sizes alternate, so that a slow moment of the machine does not hit all
    /// repeats of one size.
    pub fn time_all_step_sizes(&mut self) -> Result<[f64; MEASURED_STEP_SIZES], Problem> {
        let mut best_times = [f64::INFINITY; MEASURED_STEP_SIZES];
        for _ in 0..REPEATS {
            for (best, tokens) in best_times.iter_mut().zip(1..) {
                *best = best.min(self.time_step(1, tokens)?);
            }
        }
        Ok(best_times)
    }
}
