//! The splits that the vendors' runtimes can run, and the memory that they take.

use enginery_artifact::export::commands::STEP_TOKENS;
use enginery_compiler::export::{ExportLayout, Scheme, Writer};
use enginery_compiler::quantize::Granularity;
use enginery_compiler::shard::{Split, SplitError};
use enginery_model::{Description, Op, SequenceState};
use enginery_runtime::Load;
use enginery_spec::{Job, Runtime};

use super::scheme::GROUP_SIZES;
use crate::split::{RankMemory, SplitRules};

/// What a vendor's runtime takes of a device for itself: its context, its kernels and its graphs.
pub const RUNTIME_BYTES: u64 = 1 << 30;

pub struct VendorRules<'a> {
    pub job: &'a Job,
    pub model: &'a Description,
    pub writer: Writer,
    pub scheme: Scheme,
    pub load: Load,
}

impl VendorRules<'_> {
    /// Returns the layout of the export's files for this split. If the spec leaves the group size open, the layout has
    /// the largest size that works.
    pub fn artifact(&self, split: &Split) -> ExportLayout {
        if self.job.spec.quantization.group_size.is_some() || self.scheme.as_stored {
            return ExportLayout { writer: self.writer, scheme: self.scheme, split: split.clone() };
        }
        let size = self.largest_group_size(split).unwrap_or(self.min_group_size());
        self.artifact_with_group_size(split, size)
    }

    fn artifact_with_group_size(&self, split: &Split, size: usize) -> ExportLayout {
        let mut scheme = self.scheme;
        if let Some(weights) = &mut scheme.weights
            && let Granularity::Group(_) = weights.granularity
        {
            weights.granularity = Granularity::Group(size);
        }
        ExportLayout { writer: self.writer, scheme, split: split.clone() }
    }

    fn min_group_size(&self) -> usize {
        match self.writer {
            Writer::TensorRt { .. } => 64,
            Writer::HuggingFace(_) | Writer::Megatron { .. } => 32,
        }
    }

    /// Returns the largest group size that the format has and the split allows.
    fn largest_group_size(&self, split: &Split) -> Option<usize> {
        let mut sizes = GROUP_SIZES.into_iter().filter(|size| *size >= self.min_group_size());
        sizes.find(|size| {
            split
                .validate(self.model, self.artifact_with_group_size(split, *size).shard_alignment())
                .is_empty()
        })
    }

    /// What one tensor rank keeps for an op when every slot is full.
    fn state_bytes(&self, op: &Op, split: &Split, kv_value_bytes: usize) -> u64 {
        let sequence_bytes = match op.spec().state() {
            SequenceState::None => 0,
            SequenceState::KvCache { values_per_token, .. } => {
                // Ranks that outnumber the KV heads repeat them. Latent attention has one, which every rank holds.
                let kv_heads = if let Op::Attention(attention) = op { attention.kv_heads } else { 1 };
                let own_values = values_per_token / split.tensor.min(kv_heads);
                (own_values * kv_value_bytes).saturating_mul(self.load.sequence_length)
            }
            SequenceState::Recurrent { values } => size_of::<f32>() * values / split.tensor,
        };
        (sequence_bytes as u64).saturating_mul(self.load.batch_size as u64)
    }

    fn has_uneven_stages(&self, split: &Split) -> bool {
        let even = Split { layers_per_stage: Vec::new(), ..split.clone() };
        split.stage_sizes(self.model.layers.len()) != even.stage_sizes(self.model.layers.len())
    }
}

impl SplitRules for VendorRules<'_> {
    fn violations(&self, split: &Split) -> Vec<SplitError> {
        let runtime = self.job.runtime();
        let units = self.artifact(split).shard_alignment();
        let mut violations = Vec::new();
        let mut add = |field: &'static str, cause: String| violations.push(SplitError { field, cause });
        if runtime == Runtime::OptimumNeuron && split.pipeline > 1 {
            add("pipeline", format!("{runtime} has no pipeline stages"));
        }
        if runtime == Runtime::OptimumNeuron && split.expert > 1 {
            add("expert", format!("{runtime} has no expert split"));
        }
        if runtime == Runtime::Vllm && split.expert > 1 && split.expert != split.tensor {
            add(
                "expert",
                format!("vllm shares the experts out over all {} tensor ranks, or over none", split.tensor),
            );
        }
        if runtime != Runtime::Mindspeed && split.virtual_pipeline > 1 {
            add("virtual_pipeline", format!("{runtime} has no virtual stages"));
        }
        if runtime == Runtime::TensorrtLlm && self.has_uneven_stages(split) {
            add("layers_per_stage", format!("{runtime} splits the layers evenly"));
        }
        let vocabulary = self.model.vocabulary;
        let head_rows = units.rows * split.tensor;
        if self.scheme.head && split.tensor > 1 && !vocabulary.is_multiple_of(head_rows) {
            add("tensor", format!("a quantized head's {vocabulary} rows do not divide by {head_rows}"));
        }

        let mut shape_violations = split.validate(self.model, units);
        shape_violations.retain(|shape| violations.iter().all(|violation| violation.field != shape.field));
        violations.extend(shape_violations);
        violations
    }

    fn stage_memory(&self, split: &Split) -> Vec<RankMemory> {
        let Self { model, load, .. } = *self;
        let scheme = self.artifact(split).scheme;
        let float_bytes = scheme.dtype.format().bytes(1);
        let cells = load.batch_size.saturating_mul(load.sequence_length);
        let active_width =
            model.mlp().width * model.experts().map_or(1, |experts| experts.used) / split.tensor;
        // Each token of a step is estimated to hold three feed-forward vectors and eight hidden ones.
        let activation_bytes = float_bytes * cells.min(STEP_TOKENS) * (3 * active_width + 8 * model.hidden);
        let logit_bytes = 8 * load.batch_size * model.vocabulary;
        let kv_value_bytes = if scheme.kv_cache.is_some() { 1 } else { float_bytes };

        let mut stages = Vec::new();
        for rank in split.ranks().step_by(split.world_size() / split.pipeline) {
            let layers = split.layers(model.layers.len(), rank.stage);
            let blocks = layers.flat_map(|layer| &model.layers[layer].blocks);
            let state_bytes = blocks.map(|block| self.state_bytes(&block.op, split, kv_value_bytes));
            stages.push(RankMemory {
                weights_bytes: split.shares(model, rank).iter().map(|share| scheme.bytes(share)).sum(),
                kv_cache_bytes: state_bytes.fold(0, u64::saturating_add),
                buffers_bytes: RUNTIME_BYTES + (activation_bytes + logit_bytes) as u64,
            });
        }
        stages
    }

    /// Suggests another group size, if the split would cut through groups of the spec's size.
    fn alternative(&self, split: &Split) -> Option<String> {
        let artifact = self.artifact(split);
        let can_regroup =
            matches!(self.scheme.weights?.granularity, Granularity::Group(_)) && !self.scheme.as_stored;
        if !can_regroup || split.validate(self.model, artifact.shard_alignment()).is_empty() {
            return None;
        }
        let size = self.largest_group_size(split)?;
        if self.artifact_with_group_size(split, size) == artifact {
            return None;
        }
        Some(format!("set `quantization.group_size` to {size}"))
    }

    fn has_auto_quantization(&self) -> bool {
        false
    }
}
