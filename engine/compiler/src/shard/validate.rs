//! Checks that a model can be split as asked.

use enginery_model::{Attention, Description, counted};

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
        let Attention { heads, kv_heads, head_size, .. } = model.attention();
        let hidden = model.hidden;
        let feed_forward = model.mlp().width;
        if !heads.is_multiple_of(ranks) {
            return Some(format!("{heads} heads do not divide by {ranks}"));
        }
        if !kv_heads.is_multiple_of(ranks) && !ranks.is_multiple_of(kv_heads) {
            return Some(format!("{kv_heads} KV heads can neither be split nor repeated over {ranks} ranks"));
        }
        if self.embedding == Some(Axis::Hidden) && !hidden.is_multiple_of(ranks) {
            return Some(format!("the embedding's width of {hidden} does not divide by {ranks}"));
        }
        let parts = match model.experts() {
            Some(_) if experts_are_valid => self.expert_tensor(),
            Some(_) => 1,
            None => ranks,
        };
        let row_and_column_unit = units.rows.max(units.columns);
        let widths = [
            ("the heads' width", heads * head_size, ranks, row_and_column_unit),
            ("the KV heads' width", self.kv_heads(model) * head_size, ranks, units.rows),
            ("the feed-forward width", feed_forward, parts, row_and_column_unit),
            ("the hidden width", hidden, 1, row_and_column_unit),
        ];
        let (what, width, parts, unit) =
            widths.into_iter().find(|(_, width, parts, unit)| !width.is_multiple_of(parts * unit))?;
        Some(match (parts, width.is_multiple_of(parts)) {
            (_, false) => format!("{what} of {width} does not divide by {parts}"),
            (1, _) => format!("{what} of {width} is no whole number of the quantization's groups of {unit}"),
            _ => format!(
                "{what} of {width} leaves each of {parts} ranks {}, which is no whole number of the quantization's groups of {unit}",
                width / parts
            ),
        })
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
