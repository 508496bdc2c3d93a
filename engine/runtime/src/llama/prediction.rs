//! Multi-token prediction (MTP): drafts tokens with a model's own prediction layer.
//!
//! The layer reads a token together with the model's hidden state after the token before it, and predicts the token
//! after. It has a KV cache of its own, in a second context, which follows every step of the model.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use enginery_model::Problem;

use super::context::LlamaContext;
use super::model::LlamaModel;
use crate::{Backend, BatchEntry, Capabilities, Load};

/// A slot keeps the hidden states of this many of its last tokens, which is more than any draft has.
const KEPT_HIDDEN_STATES: usize = 32;

/// The model's hidden states after a slot's last tokens.
#[derive(Clone, Default)]
struct HiddenStates {
    rows: VecDeque<Vec<f32>>,
    /// The position after that of the last row.
    end: usize,
}

impl HiddenStates {
    fn push(&mut self, position: usize, row: &[f32]) {
        if position != self.end {
            self.rows.clear();
        }
        if self.rows.len() == KEPT_HIDDEN_STATES {
            self.rows.pop_front();
        }
        self.rows.push_back(row.into());
        self.end = position + 1;
    }

    fn truncate(&mut self, length: usize) {
        self.rows.truncate(self.rows.len().saturating_sub(self.end.saturating_sub(length)));
        self.end = self.end.min(length);
    }

    /// The hidden state before this position. The prefix cache keeps none, so after a restored prefix it is zeros. That
    /// can only make a draft worse.
    fn before(&self, position: usize, width: usize) -> Vec<f32> {
        match self.rows.back() {
            Some(row) if position == self.end => row.clone(),
            _ => vec![0.0; width],
        }
    }
}

pub struct PredictingBackend {
    main: LlamaContext,
    predictor: LlamaContext,
    /// There is one for each slot.
    hidden_states: Vec<HiddenStates>,
    hidden_width: usize,
}

impl PredictingBackend {
    /// The model must have been loaded [with its prediction layer](super::Devices::with_prediction_layer).
    pub fn new(model: &Arc<LlamaModel>, load: Load, threads: usize) -> Result<Self, Problem> {
        let (main, predictor) = LlamaContext::with_predictor(model, load, threads)?;
        let hidden_states = vec![HiddenStates::default(); main.capabilities().slots];
        Ok(Self { main, predictor, hidden_states, hidden_width: model.output_width() })
    }

    /// Decodes the entries with the model, and then with the prediction layer. Returns how many the layer has
    /// decoded. It skips position 0, since no hidden state comes before that.
    fn decode_both(&mut self, entries: &[BatchEntry], predicts: bool) -> Result<usize, Problem> {
        self.main.decode(entries)?;
        let mut predictor_entries = Vec::new();
        let mut inputs = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let hidden_states = &mut self.hidden_states[entry.slot];
            if entry.position > 0 {
                predictor_entries.push(BatchEntry { wants_logits: predicts, ..*entry });
                inputs.extend(hidden_states.before(entry.position, self.hidden_width));
            }
            hidden_states.push(entry.position, self.main.prediction_input(index)?);
        }
        self.predictor.decode_with_hidden_states(&predictor_entries, &inputs)?;
        Ok(predictor_entries.len())
    }

    /// The prediction layer's logits for a text, with one row fewer than the text has tokens. Row `i` comes from the
    /// hidden state after token `i` and from token `i + 1`, and predicts token `i + 2`.
    pub fn prediction_logits(&mut self, text: &[u32]) -> Result<Vec<f32>, Problem> {
        self.clear_slot(0);
        let entries: Vec<BatchEntry> = text
            .iter()
            .zip(0..)
            .map(|(&token, position)| BatchEntry { token, position, slot: 0, wants_logits: false })
            .collect();
        let mut logits = Vec::new();
        for batch in entries.chunks(LlamaContext::MAX_PREDICTOR_OUTPUTS) {
            for index in 0..self.decode_both(batch, true)? {
                logits.extend(self.predictor.logits(index)?);
            }
        }
        Ok(logits)
    }

    /// Makes the prediction layer follow a slot that the model has cut to this length.
    fn follow_truncation(&mut self, slot: usize, length: usize) {
        let kept = self.predictor.truncate(slot, length);
        assert_eq!(kept, length, "the prediction layer has no state");
        self.hidden_states[slot].truncate(length);
    }

    /// Continues the text greedily. Each further token is predicted from the layer's own hidden state.
    fn predict_chain(&mut self, slot: usize, text: &[u32], length: usize) -> Result<Vec<u32>, Problem> {
        let start = text.len() - 1;
        let mut token = text[start];
        let mut hidden_state = self.hidden_states[slot].before(start, self.hidden_width);
        let mut tokens = Vec::new();
        for position in start..start + length {
            let entry = BatchEntry { token, position, slot, wants_logits: true };
            self.predictor.decode_with_hidden_states(&[entry], &hidden_state)?;
            let likeliest = self.predictor.logits(0)?.iter().zip(0..).max_by(|(a, _), (b, _)| a.total_cmp(b));
            token = likeliest.map_or(0, |(_, id)| id);
            tokens.push(token);
            hidden_state = self.predictor.prediction_input(0)?.into();
        }
        Ok(tokens)
    }
}

impl Backend for PredictingBackend {
    fn max_entries(&self) -> usize {
        self.main.max_entries().min(self.predictor.max_entries())
    }

    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem> {
        self.decode_both(entries, false)?;
        Ok(())
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        self.main.logits(index)
    }

    fn predict(&mut self, slot: usize, text: &[u32], length: usize) -> Vec<u32> {
        let tokens = self.predict_chain(slot, text, length);
        // The layer reads these positions again in the next step, with the model's own hidden states.
        self.follow_truncation(slot, text.len() - 1);
        tokens.unwrap_or_default()
    }

    fn clear_slot(&mut self, slot: usize) {
        self.main.clear_slot(slot);
        self.follow_truncation(slot, 0);
    }

    fn capabilities(&self) -> Capabilities {
        self.main.capabilities()
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        self.main.copy_slot(from, to);
        self.predictor.copy_slot(from, to);
        self.hidden_states[to] = self.hidden_states[from].clone();
    }

    fn truncate(&mut self, slot: usize, length: usize) -> usize {
        let kept = self.main.truncate(slot, length);
        self.follow_truncation(slot, kept);
        kept
    }

    fn set_rewind_point(&mut self, slot: usize) {
        self.main.set_rewind_point(slot);
    }

    /// The result has the length of the model's part, that part, and the prediction layer's.
    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        let main = self.main.save(slot, positions.clone())?;
        let predictor = self.predictor.save(slot, positions)?;
        Some([&main.len().to_ne_bytes()[..], &main, &predictor].concat())
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        let (main_length, parts) = saved.split_first_chunk().expect("`save` wrote a length");
        let (main, predictor) = parts.split_at(usize::from_ne_bytes(*main_length));
        self.main.restore(slot, main) && self.predictor.restore(slot, predictor)
    }

    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>> {
        self.main.save_state(slot)
    }

    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool {
        self.follow_truncation(slot, length);
        self.main.restore_state(slot, length, saved)
    }

    fn saved_bytes(&mut self, slot: usize) -> u64 {
        self.main.saved_bytes(slot) + self.predictor.saved_bytes(slot)
    }

    fn shift(&mut self, _slot: usize, _dropped: Range<usize>) {
        unreachable!("no architecture with a prediction layer can shift its keys");
    }

    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        self.main.set_adapter(adapter)
    }
}
