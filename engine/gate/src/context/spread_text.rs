//! A short text whose passages lie far apart. It meets the last positions and the longest distances of any
//! `sequence_length` at the cost of a few hundred tokens.
//!
//! A recurrent state cannot cross a gap: it starts afresh with each passage, while the model's attention layers see the
//! earlier ones. Such a state does not depend on positions, only on the tokens that it has taken in. So it is tested on
//! the same passages without gaps, after a long lead-in.

use std::sync::Arc;

use enginery_model::text::TextProcessor;
use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{LlamaContext, LlamaModel};
use enginery_runtime::{Backend, BatchEntry, Load};

use crate::corpus::{CODE, ENGLISH, LANGUAGES, no_english_tokens};
use crate::statistics::{self, PositionScore};

/// The text is a series of runs of tokens, and this says which passage of the English text each run holds. A model
/// copies a passage that it has seen, so a repeated one shows at once whether the first is visible, and where. The
/// last run repeats the very first.
const RUN_PASSAGES: [usize; 8] = [0, 1, 2, 3, 1, 4, 2, 0];
const MAX_RUN_TOKENS: usize = 32;
pub const MAX_TEXT_TOKENS: usize = RUN_PASSAGES.len() * MAX_RUN_TOKENS;
/// A lead-in costs as much as any text of its length. This one makes the runtime hand a state on twice, from one
/// full step to the next.
const MAX_LEAD_IN_TOKENS: usize = 1024;

/// What becomes of the first token after a gap, which the runtime needs in order to skip positions. That token attends
/// only to itself, so a model reads it as the start of a new document.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BridgeToken {
    /// Only the next token sees it, as in the reference. The model then looks across the gap, where faults show.
    Hidden,
    /// All later tokens see it. Every run then starts as a document does, so that any sound model reads it well.
    Visible,
}

pub struct SpreadText {
    /// Tokens that come right before `ids`, and whose logits are not looked at.
    lead_in: Vec<u32>,
    pub ids: Vec<u32>,
    /// The position of each token, those of the lead-in first.
    positions: Vec<usize>,
    run_tokens: usize,
}

impl SpreadText {
    /// Makes a text that starts at the first of `length` positions and ends at the last. Each gap is half as wide as
    /// the one before, so the last run sees the others at many distances.
    pub fn with_gaps(text: &TextProcessor, length: usize) -> Result<Self, Problem> {
        let mut spread = Self::without_gaps(text, length)?;
        let run_count = spread.ids.len() / spread.run_tokens;
        let total_gap = length.saturating_sub(spread.ids.len());
        for (run, positions) in spread.positions.chunks_mut(spread.run_tokens).enumerate() {
            let is_last = run + 1 == run_count;
            let gaps_before = if is_last { total_gap } else { total_gap - (total_gap >> run) };
            for position in positions {
                *position += gaps_before;
            }
        }
        Ok(spread)
    }

    /// Makes a text of the same tokens as [`Self::with_gaps`], at consecutive positions.
    pub fn without_gaps(text: &TextProcessor, length: usize) -> Result<Self, Problem> {
        let english = text.tokenizer.encode_document(ENGLISH)?;
        let first_token = *english.first().ok_or_else(no_english_tokens)?;
        let run_count = (length / 2).clamp(1, RUN_PASSAGES.len());
        let run_tokens = (length / run_count).clamp(1, MAX_RUN_TOKENS);
        let passage_tokens = run_tokens - 1;
        let mut ids = Vec::new();
        for passage in &RUN_PASSAGES[..run_count] {
            // The token after a gap attends only to itself, as the first token of a text does. So each run starts with
            // the text's first token.
            ids.push(first_token);
            ids.extend(english.iter().cycle().skip(1 + passage * passage_tokens).take(passage_tokens));
        }
        Ok(Self { lead_in: Vec::new(), positions: (0..ids.len()).collect(), ids, run_tokens })
    }

    /// Makes the text of [`Self::without_gaps`], after as much other text as fits into `length` positions.
    pub fn after_lead_in(text: &TextProcessor, length: usize) -> Result<Self, Problem> {
        let passages = Self::without_gaps(text, length)?;
        let count = length.saturating_sub(passages.ids.len()).min(MAX_LEAD_IN_TOKENS);
        let other_text = text.tokenizer.encode_document(&[CODE, LANGUAGES].concat())?;
        let lead_in: Vec<u32> = other_text.into_iter().cycle().take(count).collect();
        let positions = (0..lead_in.len() + passages.ids.len()).collect();
        Ok(Self { lead_in, positions, ..passages })
    }

    fn has_gaps(&self) -> bool {
        self.span() > self.positions.len()
    }

    /// Returns the words with which a check's detail names this text.
    pub fn describe(&self) -> String {
        if self.lead_in.is_empty() {
            format!("on {} tokens spread over {} positions", self.ids.len(), self.span())
        } else {
            format!("on the last {} of {} tokens in a row", self.ids.len(), self.span())
        }
    }

    /// Returns how many positions the text spans, its gaps included.
    pub fn span(&self) -> usize {
        self.positions[self.positions.len() - 1] + 1
    }

    /// Returns the reference's last hidden states for `ids`.
    pub fn reference_states(&self, reference: Reference) -> Result<Vec<f32>> {
        let tokens = [self.lead_in.as_slice(), &self.ids].concat();
        let mut states = reference.with_positions(&self.positions).states(&[&tokens], &mut |_| ())?.concat();
        let width = states.len() / tokens.len();
        Ok(states.split_off(self.lead_in.len() * width))
    }

    /// Returns the runtime's logits, with a row for each of `ids`.
    pub fn engine_logits(
        &self,
        model: &Arc<LlamaModel>,
        load: Load,
        threads: usize,
        bridge: BridgeToken,
    ) -> Result<Vec<f32>, Problem> {
        let load = Load { batch_size: 1, sequence_length: self.span(), ..load };
        let mut context = if self.has_gaps() {
            LlamaContext::with_gaps(model, load, threads)?
        } else {
            LlamaContext::new(model, load, threads)?
        };
        let tokens = self.lead_in.iter().chain(&self.ids);
        let entries: Vec<BatchEntry> = tokens
            .zip(&self.positions)
            .map(|(&token, &position)| BatchEntry {
                token,
                position,
                slot: 0,
                wants_logits: position >= self.lead_in.len(),
            })
            .collect();

        let mut logits = Vec::new();
        let consecutive_runs = entries.chunk_by(|a, b| a.position + 1 == b.position);
        for (index, run) in consecutive_runs.enumerate() {
            if index == 0 {
                decode_entries(&mut context, run, &mut logits)?;
                continue;
            }
            context.decode_after_gap(run[0])?;
            logits.extend(context.logits(0)?);
            // The second token is decoded by itself, since it must still see the bridge token.
            decode_entries(&mut context, &run[1..2], &mut logits)?;
            if bridge == BridgeToken::Hidden {
                context.hide(0, run[0].position);
            }
            decode_entries(&mut context, &run[2..], &mut logits)?;
        }
        Ok(logits)
    }

    /// Returns the engine's perplexity on the passages that it sees for the first time. The repeated ones are left
    /// out, since whether it can copy them depends on its window.
    pub fn engine_perplexity(&self, scores: &[PositionScore]) -> f64 {
        let mut losses = Vec::new();
        for (run, run_scores) in scores.chunks(self.run_tokens).enumerate() {
            let is_repeat = RUN_PASSAGES[..run].contains(&RUN_PASSAGES[run]);
            if !is_repeat {
                // A run's last token would be scored on the first token of the next run.
                let inner_scores = &run_scores[..run_scores.len() - 1];
                losses.extend(inner_scores.iter().filter_map(|score| score.losses));
            }
        }
        statistics::perplexity(losses.iter().map(|losses| losses.engine))
    }
}

/// Decodes the entries, and appends the logits of those that want them.
fn decode_entries(
    context: &mut LlamaContext,
    entries: &[BatchEntry],
    logits: &mut Vec<f32>,
) -> Result<(), Problem> {
    for batch in entries.chunks(context.max_entries()) {
        context.decode(batch)?;
        for (index, entry) in batch.iter().enumerate() {
            if entry.wants_logits {
                logits.extend(context.logits(index)?);
            }
        }
    }
    Ok(())
}
