//! The formats of exported engines that the gate can read.

use std::path::Path;

use enginery_model::Result;

use super::ranks::Ranks;
use super::{context, hugging_face, megatron, tensorrt};

/// The format of an engine's files, with the settings that its runtime gets from elsewhere than those files.
pub enum ExportFormat {
    HuggingFace {
        /// The number of tensor-parallel ranks over which the runtime splits the model as it loads it.
        tensor: usize,
        long_context: bool,
        /// Whether the runtime applies a sliding window.
        applies_window: bool,
    },
    TensorRt,
    Megatron {
        /// The words of the launch command, which has the model's settings.
        arguments: Vec<String>,
    },
}

impl ExportFormat {
    /// Reads the engine in `folder` as its runtime would load it.
    pub(super) fn read_ranks(&self, folder: &Path) -> Result<Ranks> {
        let mut ranks = match self {
            Self::HuggingFace { tensor, long_context, .. } => {
                hugging_face::read(folder, *tensor, *long_context)?
            }
            Self::TensorRt => tensorrt::read(folder)?,
            Self::Megatron { arguments } => megatron::read(folder, arguments)?,
        };
        ranks.model = context::describe_as_served(&ranks.model);
        ranks.require_complete()?;
        Ok(ranks)
    }

    /// Whether the runtime applies a sliding window.
    pub(super) fn applies_window(&self) -> bool {
        matches!(self, Self::HuggingFace { applies_window: true, .. })
    }
}
