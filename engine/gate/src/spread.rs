//! A short text whose passages lie far apart. It meets the last positions and the longest distances of any
//! `sequence_length` at the cost of a few hundred tokens.

use std::sync::Arc;

use enginery_model::text::Text;
use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{Context, Model};
use enginery_runtime::{Backend, Entry, Load};

use crate::comparison::{Position, mean};
use crate::corpus::ENGLISH;

/// Which passage of the English text each run of tokens holds. A model copies a passage that it has seen, so a
/// repeated one shows at once whether the first is visible, and where. The last repeats the very first.
const PASSAGES: [usize; 8] = [0, 1, 2, 3, 1, 4, 2, 0];
const RUN_TOKENS: usize = 32;
pub const TOKENS: usize = PASSAGES.len() * RUN_TOKENS;

/// What becomes of the token that takes the runtime over a gap. It sees only itself, so a model reads it as the start
/// of a new document.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bridge {
    /// Only the next token sees it, as in the reference. The model then looks across the gap, where faults show.
    Hidden,
    /// Every run starts as a document does, so that any sound model reads it well.
    Kept,
}

pub struct SpreadText {
    pub ids: Vec<u32>,
    positions: Vec<usize>,
    run_tokens: usize,
}

impl SpreadText {
    /// It starts at the first of `length` positions and ends at the last. Each gap is half as wide as the one before,
    /// so the last run sees the others at many distances.
    pub fn new(text: &Text, length: usize) -> Result<Self, Problem> {
        let mut spread = Self::plain(text, length)?;
        let (runs, unused) = (spread.ids.len() / spread.run_tokens, length.saturating_sub(spread.ids.len()));
        for (run, positions) in spread.positions.chunks_mut(spread.run_tokens).enumerate() {
            let skipped = if run + 1 == runs { unused } else { unused - (unused >> run) };
            positions.iter_mut().for_each(|position| *position += skipped);
        }
        Ok(spread)
    }

    /// The same tokens without gaps.
    pub fn plain(text: &Text, length: usize) -> Result<Self, Problem> {
        let english = text.tokenizer.encode_prompt(ENGLISH)?;
        let Some(first) = english.first() else {
            return Err(Problem::malformed("tokenizer.json", "English text gives no tokens"));
        };
        let runs = (length / 2).clamp(1, PASSAGES.len());
        let run_tokens = (length / runs).clamp(1, RUN_TOKENS);
        let mut ids = Vec::new();
        for passage in &PASSAGES[..runs] {
            // The token after a gap sees only itself, so it is the one that does so in any text.
            ids.push(*first);
            ids.extend(english.iter().cycle().skip(1 + passage * (run_tokens - 1)).take(run_tokens - 1));
        }
        Ok(Self { positions: (0..ids.len()).collect(), ids, run_tokens })
    }

    /// How many positions it spans.
    pub fn length(&self) -> usize {
        self.positions[self.positions.len() - 1] + 1
    }

    pub fn states(&self, reference: Reference) -> Result<Vec<f32>> {
        Ok(reference.at(&self.positions).states(&[&self.ids], &mut |_| ())?.concat())
    }

    /// The runtime's, with a row for each token.
    pub fn logits(
        &self,
        model: &Arc<Model>,
        load: Load,
        threads: usize,
        bridge: Bridge,
    ) -> Result<Vec<f32>, Problem> {
        let load = Load { batch_size: 1, sequence_length: self.length(), ..load };
        let mut context = match self.length() > self.ids.len() {
            true => Context::with_gaps(model, load, threads)?,
            false => Context::new(model, load, threads)?,
        };
        let entry = |(token, position): (&u32, &usize)| Entry {
            token: *token,
            position: *position,
            slot: 0,
            wants_logits: true,
        };
        let entries: Vec<Entry> = self.ids.iter().zip(&self.positions).map(entry).collect();
        let mut logits = Vec::new();
        let decode = |context: &mut Context, run: &[Entry], logits: &mut Vec<f32>| -> Result<(), Problem> {
            for step in run.chunks(context.max_entries()) {
                context.decode(step)?;
                for index in 0..step.len() {
                    logits.extend(context.logits(index)?);
                }
            }
            Ok(())
        };
        for (index, run) in entries.chunk_by(|a, b| a.position + 1 == b.position).enumerate() {
            if index == 0 {
                decode(&mut context, run, &mut logits)?;
                continue;
            }
            context.decode_after_gap(run[0])?;
            logits.extend(context.logits(0)?);
            decode(&mut context, &run[1..2], &mut logits)?;
            if bridge == Bridge::Hidden {
                context.hide(0, run[0].position);
            }
            decode(&mut context, &run[2..], &mut logits)?;
        }
        Ok(logits)
    }

    /// The engine's, on the passages that it sees for the first time. Whether it can copy the others depends on its window.
    pub fn perplexity(&self, scores: &[Position]) -> f64 {
        let mut losses = Vec::new();
        for (run, scores) in scores.chunks(self.run_tokens).enumerate() {
            if !PASSAGES[..run].contains(&PASSAGES[run]) {
                let within = &scores[..scores.len() - 1];
                losses.extend(within.iter().filter_map(|score| score.losses).map(|(_, engine)| engine));
            }
        }
        mean(losses.into_iter()).exp()
    }
}
