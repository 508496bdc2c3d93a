//! The table of tensors at the start of a safetensors file.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::{Error, Problem, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug, Clone)]
pub struct Header {
    pub file: String,
    pub(crate) tensors: BTreeMap<String, Stored>,
}

#[derive(Debug, Clone)]
pub(crate) struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
}

impl Header {
    /// The length of the JSON table, from the file's first eight bytes.
    pub fn length(file: &str, start: &[u8], file_size: u64) -> Result<u64, Problem> {
        let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
        length.filter(|length| (2..=MAX_HEADER_BYTES).contains(length) && length + 8 <= file_size).ok_or_else(
            || {
                if start.starts_with(b"version ") {
                    Problem::new(
                        format!("{file} is a Git LFS pointer, not the weights"),
                        "run `git lfs pull` there",
                    )
                } else {
                    Problem::malformed(file, "this is not a safetensors file, or its header is cut off")
                }
            },
        )
    }

    pub fn parse(file: &str, table: &[u8], file_size: u64) -> Result<Self, Problem> {
        // Deserializing also checks that the tensors tile the data and fit their shapes.
        let metadata: Metadata =
            serde_json::from_slice(table).map_err(|cause| Problem::malformed(file, cause))?;
        let start = 8 + table.len() as u64;
        let expected = start.saturating_add(metadata.data_len() as u64);
        if expected != file_size {
            let cause = format!("the file has {file_size} bytes, but its header describes {expected}");
            return Err(Problem::malformed(file, cause));
        }
        let tensors = metadata.tensors().into_iter().map(|(name, info)| {
            let offset = start + info.data_offsets.0 as u64;
            (name, Stored { dtype: info.dtype, shape: info.shape.clone(), offset })
        });
        Ok(Self { file: file.into(), tensors: tensors.collect() })
    }

    pub fn read(name: &str, path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let size = file.metadata().map_err(Error::io(path))?.len();
        let mut start = vec![0; size.min(8) as usize];
        file.read_exact_at(&mut start, 0).map_err(Error::io(path))?;
        let mut table = vec![0; Self::length(name, &start, size)? as usize];
        file.read_exact_at(&mut table, 8).map_err(Error::io(path))?;
        Ok(Self::parse(name, &table, size)?)
    }
}
