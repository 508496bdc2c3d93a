//! A GGUF's weights, decoded by ggml and put back into the checkpoint's order.
//!
//! Names and row order are stated here a second time, on purpose. If they were taken from the compiler, a mistake
//! there would cancel itself out.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_model::{Description, NormPlace, Part, Result, Role, SOFT_PROMPT_KEY, Weights};
use enginery_reference::{ActivationScale, Kernels, NumberType, Rounding};
use enginery_runtime::ggml::Gguf;

use super::stored::{FLOAT32_BITS, StoredWeights};
use crate::engine_file::{EngineFile, POSITION_EMBEDDING};

pub struct GgufWeights<'a> {
    file: Gguf,
    model: &'a Description,
}

impl<'a> GgufWeights<'a> {
    pub fn open(gguf: &Path, model: &'a Description) -> Result<Self> {
        Ok(Self { file: Gguf::open(gguf)?, model })
    }

    /// Whether another tool's file has exactly the tensors that are read here. Only then do the reference and the
    /// runtime compute the same from it.
    pub fn has_expected_layout(&self, file: &EngineFile) -> bool {
        let mut expected_sizes = BTreeMap::<String, usize>::new();
        for role in self.model.roles().filter(|role| *role != Role::SoftPrompt) {
            let (rows, columns) = self.model.shape(role);
            *expected_sizes.entry(self.name(role)).or_default() += rows * columns;
        }
        let tensors = self.file.tensors().filter(|(name, _)| !name.starts_with("rope_"));
        let actual_sizes: BTreeMap<String, usize> =
            tensors.map(|(name, tensor)| (name.into(), tensor.weights)).collect();
        file.summary.family == self.model.gguf.name && actual_sizes == expected_sizes
    }

    /// Returns the parts that share one tensor with this part, in their order there. It is empty if the part has a
    /// tensor of its own.
    fn fused_parts(&self, part: Part) -> &'static [Part] {
        match part {
            Part::Query | Part::Key | Part::Value if self.model.gguf.fuses_attention => {
                &[Part::Query, Part::Key, Part::Value]
            }
            Part::Gate | Part::Up if self.model.gguf.fuses_gate => &[Part::Gate, Part::Up],
            _ => &[],
        }
    }

    /// Returns the row at which a part starts in its tensor.
    fn fused_row_offset(&self, layer: usize, part: Part) -> usize {
        let earlier_parts = self.fused_parts(part).iter().take_while(|&&fused| fused != part);
        earlier_parts.map(|&part| self.model.shape(Role::Weight { layer, part }).0).sum()
    }

    /// Returns the GGUF's name for a part of a layer.
    fn module_name(&self, part: Part) -> &'static str {
        let is_post_norm_model = self.model.norm_place == NormPlace::After;
        match part {
            Part::Query | Part::Key | Part::Value if self.model.gguf.fuses_attention => "attn_qkv",
            Part::Gate if self.model.gguf.fuses_gate => "ffn_up",
            Part::PostAttentionNorm if is_post_norm_model => "attn_output_norm",
            Part::PostFeedForwardNorm if is_post_norm_model => "layer_output_norm",
            Part::AttentionNorm => "attn_norm",
            Part::Query => "attn_q",
            Part::Key => "attn_k",
            Part::Value => "attn_v",
            Part::QueryNorm => "attn_q_norm",
            Part::KeyNorm => "attn_k_norm",
            Part::Output => "attn_output",
            Part::PostAttentionNorm => "post_attention_norm",
            Part::FeedForwardNorm => "ffn_norm",
            Part::Router => "ffn_gate_inp",
            Part::Gate => "ffn_gate",
            Part::Up => "ffn_up",
            Part::Down => "ffn_down",
            Part::PostFeedForwardNorm => "post_ffw_norm",
        }
    }

    /// Returns where a query or key feature of the checkpoint lies in the GGUF. The checkpoint pairs the two halves
    /// of a head for rotation, and the GGUF pairs neighbours.
    fn permuted_feature(&self, feature: usize) -> usize {
        let half = self.model.head_size / 2;
        let index_in_head = feature % self.model.head_size;
        let head_start = feature - index_in_head;
        head_start + 2 * (index_in_head % half) + index_in_head / half
    }

    /// Reads query or key features of `width` values each, and undoes the rotary permutation.
    fn read_unpermuted(&self, name: &str, first_feature: usize, width: usize, out: &mut [f32]) -> Result<()> {
        for (feature, values) in (first_feature..).zip(out.chunks_mut(width)) {
            self.file.read(name, self.permuted_feature(feature) * width, values)?;
        }
        Ok(())
    }

    /// Reads the soft prompt as the runtime feeds it to the model. Values that the file lacks become NaN, which
    /// fails the check.
    fn read_soft_prompt(&self, first_value: usize, out: &mut [f32]) {
        let scale = match self.model.scales.lookup {
            Some(scale) if self.model.gguf.scales_vectors => scale as f32,
            _ => 1.0,
        };
        let mut values = self.file.soft_prompt.iter().skip(first_value);
        out.fill_with(|| values.next().map_or(f32::NAN, |value| value * scale));
    }
}

impl StoredWeights for GgufWeights<'_> {
    fn significant_bits(&self, role: Role) -> Result<i32> {
        if role == Role::SoftPrompt {
            return Ok(FLOAT32_BITS);
        }
        Ok(self.file.tensor(&self.name(role))?.storage.significant_bits())
    }

    fn is_quantized(&self, role: Role) -> bool {
        // ggml rounds the input of exactly those matrices that are quantized.
        self.input(role).is_some()
    }
}

impl Kernels for GgufWeights<'_> {
    fn input(&self, role: Role) -> Option<Rounding> {
        let tensor = self.file.tensor(&self.name(role)).ok()?;
        let block = tensor.storage.input_block()?;
        Some(Rounding { numbers: NumberType::Int8, scale: ActivationScale::Block(block) })
    }
}

impl Weights for GgufWeights<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        let suffix = if role.is_bias() { ".bias" } else { ".weight" };
        match role.weight() {
            Role::Weight { layer, part } => format!("blk.{layer}.{}{suffix}", self.module_name(part)),
            Role::Expert { layer, part, .. } => format!("blk.{layer}.{}_exps.weight", self.module_name(part)),
            Role::Embedding => "token_embd.weight".into(),
            Role::Positions => POSITION_EMBEDDING.into(),
            Role::TokenTypes => "token_types.weight".into(),
            Role::SoftPrompt => SOFT_PROMPT_KEY.into(),
            Role::EmbeddingNorm => format!("token_embd_norm{suffix}"),
            Role::FinalNorm => format!("output_norm{suffix}"),
            _ => "output.weight".into(),
        }
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (rows, columns) = self.model.shape(role);
        let name = self.name(role);
        match role {
            Role::SoftPrompt => {
                self.read_soft_prompt(first_row * columns, out);
                Ok(())
            }
            Role::Weight { layer, part } | Role::Bias { layer, part } => {
                // An output feature has a whole row of a matrix, but one value of a bias.
                let width = if role.is_bias() { 1 } else { columns };
                if self.model.pairs_differ() && matches!(part, Part::Query | Part::Key) {
                    self.read_unpermuted(&name, first_row, width, out)
                } else {
                    self.file.read(&name, (self.fused_row_offset(layer, part) + first_row) * width, out)
                }
            }
            Role::Expert { expert, .. } => self.file.read(&name, (expert * rows + first_row) * columns, out),
            _ => self.file.read(&name, first_row * columns, out),
        }
    }
}
