//! Reads the header of a safetensors file: its length in eight bytes, and then a table of tensors as JSON.

use safetensors::tensor::Metadata;

use super::source::{ByteSource, MAX_HEADER_BYTES};
use crate::tensor::{StoredTensor, TensorTable};

const LENGTH_BYTES: u64 = 8;

/// `json_length` is the number with which the file starts.
pub fn read(source: &dyn ByteSource, json_length: u64) -> Result<TensorTable, String> {
    let file_size = source.size();
    if !(2..=MAX_HEADER_BYTES).contains(&json_length) || LENGTH_BYTES + json_length > file_size {
        return Err("this is not a safetensors file, or its header is cut off".into());
    }
    let mut json = vec![0; json_length as usize];
    source.fill(LENGTH_BYTES, &mut json).map_err(|cause| cause.to_string())?;
    // Deserializing also checks that the tensors cover the data without gaps, and fit their shapes.
    let metadata: Metadata = serde_json::from_slice(&json).map_err(|cause| cause.to_string())?;

    let data_start = LENGTH_BYTES + json_length;
    let expected_size = data_start.saturating_add(metadata.data_len() as u64);
    if expected_size != file_size {
        return Err(format!("the file has {file_size} bytes, but its header describes {expected_size}"));
    }
    let mut tensors = TensorTable::new();
    for (name, info) in metadata.tensors() {
        let offset = data_start + info.data_offsets.0 as u64;
        tensors.insert(name, StoredTensor::new(info.dtype, info.shape.clone(), offset));
    }
    Ok(tensors)
}
