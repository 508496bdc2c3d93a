//! The engine's weights, decoded by ggml and put back into the checkpoint's order.
//!
//! Names and row order are stated here a second time, on purpose: taken from the compiler, a
//! mistake there would cancel itself out.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_model::{Description, NormPlace, Part, Result, Role, SOFT_PROMPT_KEY, Weights};
use enginery_reference::{Kernels, Numbers, Rounding, Scale};
use enginery_runtime::ggml::Gguf;

use crate::engine_file::EngineFile;
use crate::rows::Decoded;

pub struct ReadBack<'a> {
    file: Gguf,
    model: &'a Description,
}

impl<'a> ReadBack<'a> {
    pub fn open(gguf: &Path, model: &'a Description) -> Result<Self> {
        Ok(Self { file: Gguf::open(gguf)?, model })
    }

    /// For another tool's file: whether it has just the tensors that are read here, so that both compute the same.
    pub fn matches(&self, file: &EngineFile) -> bool {
        let mut wanted = BTreeMap::<String, usize>::new();
        for role in self.model.roles().filter(|role| *role != Role::SoftPrompt) {
            let (rows, columns) = self.model.shape(role);
            *wanted.entry(self.name(role)).or_default() += rows * columns;
        }
        let tensors = self.file.tensors().filter(|(name, _)| !name.starts_with("rope_"));
        let found: BTreeMap<String, usize> =
            tensors.map(|(name, tensor)| (name.into(), tensor.weights)).collect();
        file.summary.family == self.model.gguf.name && found == wanted
    }

    /// The parts that share this part's tensor, in their order there.
    fn neighbours(&self, part: Part) -> &'static [Part] {
        match part {
            Part::Query | Part::Key | Part::Value if self.model.gguf.fuses_attention => {
                &[Part::Query, Part::Key, Part::Value]
            }
            Part::Gate | Part::Up if self.model.gguf.fuses_gate => &[Part::Gate, Part::Up],
            _ => &[],
        }
    }

    /// Where the checkpoint's query or key feature lies in the engine, whose rotary pairs are neighbours.
    fn paired(&self, feature: usize) -> usize {
        let (size, half) = (self.model.head_size, self.model.head_size / 2);
        let within = feature % size;
        feature - within + 2 * (within % half) + within / half
    }
}

impl Decoded for ReadBack<'_> {
    fn precision(&self, role: Role) -> Result<i32> {
        Ok(if role == Role::SoftPrompt {
            23
        } else {
            self.file.tensor(&self.name(role))?.storage.precision()
        })
    }

    fn is_quantized(&self, role: Role) -> bool {
        self.input(role).is_some()
    }
}

impl Kernels for ReadBack<'_> {
    fn input(&self, role: Role) -> Option<Rounding> {
        let block = self.file.tensor(&self.name(role)).ok()?.storage.input_block()?;
        Some(Rounding { numbers: Numbers::Int8, scale: Scale::Block(block) })
    }
}

impl Weights for ReadBack<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        let suffix = if role.is_bias() { ".bias" } else { ".weight" };
        let (layer, part, suffix) = match role.weight() {
            Role::Weight { layer, part } => (layer, part, suffix),
            Role::Expert { layer, part, .. } => (layer, part, "_exps.weight"),
            Role::Embedding => return "token_embd.weight".into(),
            Role::Positions => return "position_embd.weight".into(),
            Role::TokenTypes => return "token_types.weight".into(),
            Role::SoftPrompt => return SOFT_PROMPT_KEY.into(),
            Role::EmbeddingNorm => return format!("token_embd_norm{suffix}"),
            Role::FinalNorm => return format!("output_norm{suffix}"),
            _ => return "output.weight".into(),
        };
        let module = match (part, self.neighbours(part), self.model.norm_place) {
            (_, [Part::Query, ..], _) => "attn_qkv",
            (Part::Up, ..) | (_, [Part::Gate, ..], _) => "ffn_up",
            (Part::PostAttentionNorm, _, NormPlace::After) => "attn_output_norm",
            (Part::PostFeedForwardNorm, _, NormPlace::After) => "layer_output_norm",
            (Part::AttentionNorm, ..) => "attn_norm",
            (Part::Query, ..) => "attn_q",
            (Part::Key, ..) => "attn_k",
            (Part::Value, ..) => "attn_v",
            (Part::QueryNorm, ..) => "attn_q_norm",
            (Part::KeyNorm, ..) => "attn_k_norm",
            (Part::Output, ..) => "attn_output",
            (Part::PostAttentionNorm, ..) => "post_attention_norm",
            (Part::FeedForwardNorm, ..) => "ffn_norm",
            (Part::Router, ..) => "ffn_gate_inp",
            (Part::Gate, ..) => "ffn_gate",
            (Part::Down, ..) => "ffn_down",
            (Part::PostFeedForwardNorm, ..) => "post_ffw_norm",
        };
        format!("blk.{layer}.{module}{suffix}")
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (rows, columns) = self.model.shape(role);
        let name = self.name(role);
        let mut features = |width: usize| {
            let mut features = out.chunks_mut(width).zip(first_row..);
            features.try_for_each(|(out, feature)| self.file.read(&name, self.paired(feature) * width, out))
        };
        let width = if role.is_bias() { 1 } else { columns };
        match role {
            Role::SoftPrompt => {
                let scale =
                    self.model.scales.lookup.filter(|_| self.model.gguf.scales_vectors).unwrap_or(1.0) as f32;
                let mut values = self.file.soft_prompt.iter().skip(first_row * columns);
                out.fill_with(|| values.next().map_or(f32::NAN, |value| value * scale));
                Ok(())
            }
            Role::Weight { part, .. } | Role::Bias { part, .. }
                if self.model.pairs_differ() && [Part::Query, Part::Key].contains(&part) =>
            {
                features(width)
            }
            Role::Weight { layer, part } | Role::Bias { layer, part } => {
                let above = self.neighbours(part).iter().take_while(|other| **other != part);
                let above: usize =
                    above.map(|part| self.model.shape(Role::Weight { layer, part: *part }).0).sum();
                self.file.read(&name, (above + first_row) * width, out)
            }
            Role::Expert { expert, .. } => self.file.read(&name, (expert * rows + first_row) * columns, out),
            _ => self.file.read(&name, first_row * columns, out),
        }
    }
}
