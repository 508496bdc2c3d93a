//! Tells from a GGUF tensor's name and shape what it is.

use enginery_model::header::gguf::GgufTensorInfo;

/// Tensors with fewer columns are convolutions and the like, whose zeros say little about damage.
const MIN_MATRIX_COLUMNS: usize = 32;

pub fn layer_index(tensor: &GgufTensorInfo) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

pub fn column_count(tensor: &GgufTensorInfo) -> usize {
    tensor.dimensions[0] as usize
}

/// Returns the rows of one matrix. A tensor of experts holds several matrices.
pub fn rows_per_matrix(tensor: &GgufTensorInfo) -> usize {
    tensor.dimensions.get(1).map_or(1, |rows| *rows as usize)
}

/// Whether the tensor belongs to the layers that predict further tokens, which are not run.
fn is_in_prediction_layer(tensor: &GgufTensorInfo) -> bool {
    tensor.name.contains(".nextn.")
}

/// Whether the tensor is a matrix that must hold trained weights.
pub fn is_trained_matrix(tensor: &GgufTensorInfo) -> bool {
    // A model may never have learned its token types.
    let may_be_untrained = tensor.name == "token_types.weight" || is_in_prediction_layer(tensor);
    let is_wide = column_count(tensor) >= MIN_MATRIX_COLUMNS;
    tensor.name.ends_with(".weight") && rows_per_matrix(tensor) > 1 && is_wide && !may_be_untrained
}

pub fn is_norm(tensor: &GgufTensorInfo) -> bool {
    tensor.name.ends_with("norm.weight") && !is_in_prediction_layer(tensor)
}

/// Whether the tensor is a matrix of an attention, feed-forward or state-space block.
pub fn is_projection(tensor: &GgufTensorInfo) -> bool {
    let modules = [".attn_", ".ffn_", ".ssm_in.", ".ssm_out."];
    is_trained_matrix(tensor) && modules.iter().any(|module| tensor.name.contains(module))
}

pub fn is_key_or_value(tensor: &GgufTensorInfo) -> bool {
    tensor.name.contains(".attn_k.") || tensor.name.contains(".attn_v.")
}

/// Whether the tensor has a row for each token: it is the embedding or the head.
pub fn is_vocabulary(tensor: &GgufTensorInfo) -> bool {
    matches!(tensor.name.as_str(), "token_embd.weight" | "output.weight")
}
