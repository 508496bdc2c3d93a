//! Checks that a model can be split as asked.

use enginery_model::{Attention, Description, Op, TensorKind, counted};

use super::cut::{Cut, cut_of};
use super::split::{Axis, Split};

/// What a rank's part of a quantized matrix must be a multiple of, so that no group or tile straddles two ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ShardAlignment {
    pub rows: usize,
    pub columns: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SplitError {
    /// The field of [`Split`] that must change.
    pub field: &'static str,
    pub cause: String,
}

impl ShardAlignment {
    pub const ANY: Self = Self { rows: 1, columns: 1 };
}

/// A width that is divided into `parts`, each of which must be a multiple of `unit`.
struct Width {
    /// What messages call it.
    what: String,
    size: usize,
    parts: usize,
    unit: usize,
}

impl Width {
    fn new(what: &str, size: usize, parts: usize, unit: usize) -> Self {
        Self { what: what.into(), size, parts, unit }
    }

    fn error(&self) -> Option<String> {
        let Self { what, size, parts, unit } = self;
        if size.is_multiple_of(parts * unit) {
            return None;
        }
        let no_whole_groups = format!("no whole number of the quantization's groups of {unit}");
        Some(if !size.is_multiple_of(*parts) {
            format!("{what} of {size} does not divide by {parts}")
        } else if *parts == 1 {
            format!("{what} of {size} is {no_whole_groups}")
        } else {
            format!(
                "{what} of {size} leaves each of {parts} ranks {}, which is {no_whole_groups}",
                size / parts
            )
        })
    }
}

/// No head may be cut in two.
fn heads_error(op: &Op, ranks: usize) -> Option<String> {
    let heads = match op {
        Op::Attention(attention) => attention.heads,
        Op::LatentAttention(attention) => attention.heads,
        Op::DeltaNet(delta_net) => delta_net.key_heads,
        Op::Mamba2(mamba) if mamba.groups > 1 && !mamba.groups.is_multiple_of(ranks) => {
            return Some(format!("{} groups of Mamba heads do not divide by {ranks}", mamba.groups));
        }
        Op::Mamba2(mamba) => mamba.heads,
        _ => return None,
    };
    if !heads.is_multiple_of(ranks) {
        return Some(format!("{heads} heads do not divide by {ranks}"));
    }
    if let Op::Attention(Attention { kv_heads, .. }) = *op
        && !kv_heads.is_multiple_of(ranks)
        && !ranks.is_multiple_of(kv_heads)
    {
        return Some(format!("{kv_heads} KV heads can neither be split nor repeated over {ranks} ranks"));
    }
    None
}

impl Split {
    /// Lists what is wrong with the split. If nothing is, every rank's share is well defined.
    pub fn validate(&self, model: &Description, units: ShardAlignment) -> Vec<SplitError> {
        let expert_cause = self.expert_error(model);
        let mut errors = Vec::new();
        if let Some(cause) = self.tensor_error(model, units, expert_cause.is_none()) {
            errors.push(SplitError { field: "tensor", cause });
        }
        if let Some(cause) = expert_cause {
            errors.push(SplitError { field: "expert", cause });
        }
        errors.extend(self.validate_stages(model.layers.len()));
        errors
    }

    fn tensor_error(
        &self,
        model: &Description,
        units: ShardAlignment,
        experts_are_valid: bool,
    ) -> Option<String> {
        let ranks = self.tensor;
        let ops = || model.blocks().map(|id| &model.block(id).op);
        if let Some(cause) = ops().find_map(|op| heads_error(op, ranks)) {
            return Some(cause);
        }
        let hidden = model.hidden;
        if self.embedding == Some(Axis::Hidden) && !hidden.is_multiple_of(ranks) {
            return Some(format!("the embedding's width of {hidden} does not divide by {ranks}"));
        }
        let expert_parts = if experts_are_valid { self.expert_tensor() } else { 1 };
        let mut widths = ops().flat_map(|op| self.widths(op, hidden, units, expert_parts));
        let hidden_width = Width::new("the hidden width", hidden, 1, units.rows.max(units.columns));
        widths.find_map(|width| width.error()).or_else(|| hidden_width.error())
    }

    /// The widths of an op that must divide over the ranks. One expert is split into `expert_parts`.
    fn widths(&self, op: &Op, hidden: usize, units: ShardAlignment, expert_parts: usize) -> Vec<Width> {
        const FEED_FORWARD: &str = "the feed-forward width";
        let ranks = self.tensor;
        // Such a width counts the rows of one matrix, and the columns of the next.
        let unit = units.rows.max(units.columns);
        match op {
            Op::Attention(Attention { heads, kv_heads, head_size, .. }) => vec![
                Width::new("the heads' width", heads * head_size, ranks, unit),
                Width::new("the KV heads' width", ranks.max(*kv_heads) * head_size, ranks, units.rows),
            ],
            Op::Mlp(mlp) => vec![Width::new(FEED_FORWARD, mlp.width, ranks, unit)],
            Op::Moe(experts) => {
                let mut widths = vec![Width::new(FEED_FORWARD, experts.expert.width, expert_parts, unit)];
                if let Some(shared) = experts.shared {
                    widths.push(Width::new("the shared expert's width", shared.mlp.width, ranks, unit));
                }
                widths
            }
            _ => self.matrix_widths(op, hidden, units, expert_parts),
        }
    }

    /// The rows and the columns of each matrix of an op that may be quantized.
    fn matrix_widths(
        &self,
        op: &Op,
        hidden: usize,
        units: ShardAlignment,
        expert_parts: usize,
    ) -> Vec<Width> {
        let what = format!("the {}'s width", op.spec().name());
        let mut widths = Vec::new();
        for tensor in op.spec().tensors(hidden) {
            if tensor.part.kind() == TensorKind::Matrix {
                let ranks = if tensor.experts.is_some() { expert_parts } else { self.tensor };
                let parts = |cut| if cut_of(tensor.part) == Some(cut) { ranks } else { 1 };
                widths.push(Width::new(&what, tensor.rows, parts(Cut::Rows), units.rows));
                widths.push(Width::new(&what, tensor.columns, parts(Cut::Columns), units.columns));
            }
        }
        widths
    }

    fn expert_error(&self, model: &Description) -> Option<String> {
        let ranks = self.expert;
        match model.experts().map(|experts| experts.count) {
            None if ranks > 1 => Some("the model has no experts".into()),
            Some(count) if !count.is_multiple_of(ranks) => {
                Some(format!("{count} experts do not divide by {ranks}"))
            }
            _ if !self.experts_apart && !self.tensor.is_multiple_of(ranks) => Some(format!(
                "the tensor ranks share the experts out, and {} of them do not divide by {ranks}",
                self.tensor
            )),
            _ => None,
        }
    }

    /// Checks the pipeline stages, for which the number of layers is enough.
    pub fn validate_stages(&self, layers: usize) -> Option<SplitError> {
        let Self { pipeline, virtual_pipeline, layers_per_stage: listed, noop_layers: noops, .. } = self;
        let places = layers + noops.len();
        let sum: usize = listed.iter().sum();
        let stack = match noops.len() {
            0 => counted(layers, "layer"),
            count => format!("{} and {}", counted(layers, "layer"), counted(count, "no-op layer")),
        };
        let is_repeated = |(index, place): (usize, &usize)| noops[..index].contains(place);
        let (field, cause) = if *pipeline > places {
            ("pipeline", format!("{stack} cannot fill {pipeline} stages"))
        } else if !listed.is_empty() && (*virtual_pipeline > 1 || !noops.is_empty()) {
            ("layers_per_stage", "it cannot go with virtual stages or no-op layers".into())
        } else if !listed.is_empty() && listed.len() != *pipeline {
            (
                "layers_per_stage",
                format!("it lists {}, but there are {pipeline}", counted(listed.len(), "stage")),
            )
        } else if !listed.is_empty() && (sum != layers || listed.contains(&0)) {
            ("layers_per_stage", format!("it lists {}, but the model has {layers}", counted(sum, "layer")))
        } else if noops.iter().any(|place| *place >= places) || noops.iter().enumerate().any(is_repeated) {
            ("noop_layers", format!("its places must differ, and lie from 0 to {}", places - 1))
        } else if !noops.is_empty() && !places.is_multiple_of(*pipeline) {
            ("noop_layers", format!("{stack} do not divide into {pipeline} stages"))
        } else if *virtual_pipeline > 1 && *pipeline == 1 {
            ("virtual_pipeline", "virtual stages need a pipeline of several stages".into())
        } else if *virtual_pipeline > 1 && !places.is_multiple_of(pipeline * virtual_pipeline) {
            let cause =
                format!("{stack} do not divide into {pipeline} stages of {virtual_pipeline} runs each");
            ("virtual_pipeline", cause)
        } else {
            return None;
        };
        Some(SplitError { field, cause })
    }
}
