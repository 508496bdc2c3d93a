//! Measures which settings are quickest for one engine on this machine.

use std::sync::Arc;
use std::time::Instant;

use enginery_model::Problem;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::llama::{Context, Model};
use crate::{Backend, Entry, Load};

/// The steps in which the trial's prompt is read. Each is a micro-batch that could be chosen.
const MICRO_BATCHES: [usize; 3] = [128, 64, 32];
const MEASURED_STEPS: usize = 8;
const REPEATS: usize = 3;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tuning {
    pub threads: usize,
    /// Null where the runtime chooses.
    pub flash_attention: Option<bool>,
    /// The tokens of a step that reads prompts while replies wait.
    pub micro_batch: usize,
    /// The time of a step with 1, 2, 3... tokens, as a multiple of the first.
    pub step_costs: Vec<f64>,
    /// The time of a step with one token. Null if nothing was measured, as on a machine that was busy.
    pub step_seconds: Option<f64>,
}

impl Tuning {
    pub fn usual(threads: usize) -> Self {
        let step_costs = (0..MEASURED_STEPS).map(|more| (10 + 4 * more) as f64 / 10.0).collect();
        Self { threads, flash_attention: None, micro_batch: 64, step_costs, step_seconds: None }
    }

    /// Kernels take rows four at a time, so larger steps repeat the pattern of the last four that were measured.
    pub(crate) fn cost(&self, tokens: usize) -> f32 {
        let known = self.step_costs.len();
        if known <= 4 || tokens <= known {
            return self.step_costs.get(tokens.max(1) - 1).map_or(tokens as f32, |cost| *cost as f32);
        }
        let rounds = (tokens - known).div_ceil(4);
        let per_round = (self.step_costs[known - 1] - self.step_costs[known - 5]).max(0.2);
        (self.step_costs[tokens - 4 * rounds - 1] + rounds as f64 * per_round) as f32
    }

    /// Blocking. With other work on the machine the times would mislead, so it then gives the usual settings.
    pub fn measure(model: &Arc<Model>, load: Load, threads: usize) -> Result<Self, Problem> {
        let fixed = load.flash_attention_fixed();
        let (start, waited) = (Instant::now(), seconds_waited());
        let with = |flash| Trial::new(model, Load { flash_attention: Some(flash), ..load }, threads);
        let mut flash = fixed.unwrap_or(true);
        let mut trial = with(flash)?;
        let per_prompt_token = trial.read_prompt()?;
        if fixed.is_none() {
            let mut other = with(false)?;
            other.feign_prompt()?;
            if other.beats(&mut trial)? {
                (trial, flash) = (other, false);
            }
        }
        let mut steps = trial.steps()?;
        let (mut chosen, mut least) = (threads, steps[0] + steps[MEASURED_STEPS - 1]);
        let mut counts = vec![threads * 3 / 4, threads / 2, threads / 4];
        counts.dedup();
        for fewer in counts.into_iter().filter(|fewer| *fewer > 0) {
            trial.context.set_threads(fewer);
            let one = trial.step(1)?;
            // Fewer still would be slower still.
            if one > 1.25 * steps[0] {
                break;
            }
            let seconds = one + trial.step(MEASURED_STEPS)?;
            (chosen, least) = if is_quicker(seconds, least) { (fewer, seconds) } else { (chosen, least) };
        }
        if chosen != threads {
            trial.context.set_threads(chosen);
            steps = trial.steps()?;
        }
        if seconds_waited() - waited > 0.1 * threads as f64 * start.elapsed().as_secs_f64() {
            return Ok(Self::usual(threads));
        }
        let quickest = per_prompt_token.iter().copied().fold(f64::INFINITY, f64::min);
        let sizes = MICRO_BATCHES.into_iter().zip(per_prompt_token);
        let micro_batch = sizes.filter(|(_, seconds)| *seconds <= 1.1 * quickest).map(|(size, _)| size).min();
        Ok(Self {
            threads: chosen,
            flash_attention: Some(flash),
            micro_batch: micro_batch.unwrap_or(MICRO_BATCHES[0]),
            step_costs: steps.iter().map(|seconds| (100.0 * seconds / steps[0]).round() / 100.0).collect(),
            step_seconds: Some(steps[0]),
        })
    }
}

/// By more than the noise, so that the usual setting stays where it makes no difference.
fn is_quicker(seconds: f64, usual: f64) -> bool {
    1.04 * seconds + 1e-3 < usual
}

/// A context in which a few slots hold a short prompt.
struct Trial {
    context: Context,
    vocabulary: usize,
    slots: usize,
    held: usize,
    is_apart: bool,
}

impl Trial {
    fn new(model: &Arc<Model>, load: Load, threads: usize) -> Result<Self, Problem> {
        let slots = load.batch_size.min(4);
        let context = Context::new(model, Load { batch_size: slots, sequence_length: 256, ..load }, threads)?;
        // llama.cpp aborts past the last learned position.
        if context.abilities().positions < 2 * MEASURED_STEPS {
            return Err(Problem::new(
                "the model has too few positions to be tuned",
                "skip the check `speed`",
            ));
        }
        let mut trial =
            Self { context, vocabulary: model.vocabulary(), slots, held: 0, is_apart: model.is_apart };
        // The first step reads the weights from disk.
        trial.run(1, MEASURED_STEPS, false)?;
        trial.context.forget(0);
        Ok(trial)
    }

    /// The micro-batches, cut down to what the model and the context have room for.
    fn prompt_steps(&self) -> [usize; 3] {
        let whole: usize = MICRO_BATCHES.iter().sum();
        let room = self.context.abilities().positions.saturating_sub(MEASURED_STEPS).min(whole);
        MICRO_BATCHES.map(|size| (size * room / whole).clamp(1, self.context.max_entries()))
    }

    /// Gives the time of a token in each micro-batch.
    fn read_prompt(&mut self) -> Result<[f64; 3], Problem> {
        let mut per_token = [0.0; 3];
        for (seconds, size) in per_token.iter_mut().zip(self.prompt_steps()) {
            *seconds = self.run(1, size, false)? / size as f64;
            self.held += size;
        }
        self.spread(1);
        Ok(per_token)
    }

    /// Attention's time goes by the number of cells and not by what they hold, so copies of one step do.
    fn feign_prompt(&mut self) -> Result<(), Problem> {
        let steps @ [.., last] = self.prompt_steps();
        let whole: usize = steps.iter().sum();
        if self.is_apart || whole > self.context.abilities().savable {
            return self.read_prompt().map(drop);
        }
        self.run(1, last, false)?;
        self.held = last;
        self.spread(whole / last);
        Ok(())
    }

    /// Leaves so many copies of the first slot's cells in each slot. Slots that cannot get them are not used.
    fn spread(&mut self, copies: usize) {
        // Without flash attention, llama.cpp restores each channel of each layer by itself: minutes on a GPU that is shared.
        if self.is_apart && self.context.abilities().cuts {
            return (1..self.slots).for_each(|slot| self.context.share(0, slot));
        }
        let is_savable = self.held <= self.context.abilities().savable;
        let saved = is_savable.then(|| self.context.save(0, 0..self.held)).flatten();
        let mut fill = |slot: &usize| {
            (usize::from(*slot == 0)..copies)
                .all(|_| saved.as_ref().is_some_and(|saved| self.context.restore(*slot, saved)))
        };
        self.slots = (0..self.slots).take_while(&mut fill).count().max(1);
    }

    /// The tokens vary, so that they reach different experts.
    fn run(&mut self, slots: usize, tokens: usize, wants_logits: bool) -> Result<f64, Problem> {
        let places =
            (0..slots).flat_map(|slot| (self.held..self.held + tokens).map(move |position| (slot, position)));
        let entries = places.map(|(slot, position)| {
            let token = ((position + 1) * 7919 + slot * 104_729) % self.vocabulary.min(8192);
            Entry { token: token as u32, position, slot, wants_logits }
        });
        let (entries, start) = (entries.collect::<Vec<_>>(), Instant::now());
        self.context.decode(&entries)?;
        self.context.finish();
        Ok(start.elapsed().as_secs_f64())
    }

    /// The time of a step with so many tokens in each of so many slots.
    fn once(&mut self, slots: usize, tokens: usize) -> Result<f64, Problem> {
        // A recurrent state cannot go back.
        self.held = if self.context.abilities().cuts { self.held } else { 0 };
        (0..self.slots).for_each(|slot| self.context.truncate(slot, self.held));
        self.run(slots, tokens, true)
    }

    fn step(&mut self, tokens: usize) -> Result<f64, Problem> {
        (0..REPEATS).try_fold(f64::INFINITY, |least, _| Ok(least.min(self.once(1, tokens)?)))
    }

    /// For one reply and for several, and in every turn, so that a slow moment decides nothing.
    fn beats(&mut self, usual: &mut Self) -> Result<bool, Problem> {
        for slots in [1, self.slots.min(usual.slots)].repeat(REPEATS) {
            if !is_quicker(self.once(slots, 1)?, usual.once(slots, 1)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The least time of each size. They take turns, so that a slow moment does not fall on one of them.
    fn steps(&mut self) -> Result<[f64; MEASURED_STEPS], Problem> {
        let mut least = [f64::INFINITY; MEASURED_STEPS];
        for index in (0..MEASURED_STEPS).cycle().take(REPEATS * MEASURED_STEPS) {
            least[index] = least[index].min(self.once(1, index + 1)?);
        }
        Ok(least)
    }
}

/// For how long this process's threads have been ready to run, but without a processor. Only Linux tells.
fn seconds_waited() -> f64 {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let waits = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse::<f64>().ok()
    });
    waits.sum::<f64>() / 1e9
}
