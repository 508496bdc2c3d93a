//! Reads the table of tensors in a weights file, without the weights.

mod archive;
mod cursor;
pub mod gguf;
mod npz;
mod pickle;
mod safetensors;
mod source;
mod torch;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

pub use self::source::ByteSource;
use crate::files::is_gguf;
use crate::tensor::Shard;
pub use crate::tensor::{StoredTensor, TensorTable};
use crate::{Error, Problem, Result};

/// The header of one weights file.
#[derive(Clone)]
pub struct Header {
    /// The file's name within its checkpoint.
    pub file: String,
    /// This is empty for a GGUF, whose tensors only the runtime reads.
    pub(crate) tensors: TensorTable,
    pub gguf: Option<Arc<gguf::GgufMetadata>>,
}

/// Opens a weights file, and returns its tensors ready for reading.
pub fn open_tensors(name: &str, path: &Path) -> Result<TensorTable> {
    Ok(Header::open(name, path)?.tensors)
}

impl Header {
    /// The number of values in all its tensors.
    pub fn weight_count(&self) -> u64 {
        self.tensors.values().map(|stored| stored.count() as u64).sum()
    }

    /// Parses a header in the format that the name of `file` tells.
    pub fn parse(file: &str, source: &dyn ByteSource) -> Result<Self, Problem> {
        let mut first_bytes = [0; 8];
        if source.size() >= 8 && source.fill(0, &mut first_bytes).is_ok() && first_bytes == *b"version " {
            let message = format!("{file} is a Git LFS pointer, not the weights");
            return Err(Problem::new(message, "run `git lfs pull` there"));
        }
        let malformed = |cause| Problem::malformed(file, cause);
        if is_gguf(file) {
            let gguf = gguf::GgufMetadata::read(source).map_err(malformed)?;
            return Ok(Self { file: file.into(), tensors: TensorTable::new(), gguf: Some(Arc::new(gguf)) });
        }
        let tensors = match file.rsplit('.').next() {
            Some("npz") => npz::read(source),
            Some("bin" | "pth") => torch::read(source),
            Some("pt") => torch::read_megatron(source),
            _ => safetensors::read(source, u64::from_le_bytes(first_bytes)),
        };
        Ok(Self { file: file.into(), tensors: tensors.map_err(malformed)?, gguf: None })
    }

    /// Reads the header of a local file, and closes the file again.
    pub fn read(name: &str, path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Self::parse(name, &file)?)
    }

    /// Reads the header of a local file, and keeps the file open so that the tensors can be read.
    pub(crate) fn open(name: &str, path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let mut header = Self::parse(name, &file)?;
        let shard = Arc::new(Shard::new(path.into(), file));
        for stored in header.tensors.values_mut() {
            stored.shard = Some(shard.clone());
        }
        Ok(header)
    }
}
