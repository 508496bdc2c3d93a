//! The table of tensors in a weights file, read without the weights.

mod archive;
mod cursor;
pub mod gguf;
mod npz;
mod pickle;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::Metadata;

use crate::tensor::Shard;
pub use crate::tensor::Stored;
use crate::{Error, Problem, Result};

/// That of safetensors, taken for every format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A file, here or far away.
pub trait Bytes {
    fn size(&self) -> u64;

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    /// Whether tensors may be read too. If not, requests that only find where they start are spared.
    fn is_local(&self) -> bool;
}

impl Bytes for File {
    fn size(&self) -> u64 {
        self.metadata().map_or(0, |file| file.len())
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, offset)
    }

    fn is_local(&self) -> bool {
        true
    }
}

impl Bytes for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), out)
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Header {
    pub file: String,
    pub(crate) tensors: Table,
    /// A GGUF's tensors are not read here, but by the runtime.
    pub gguf: Option<Arc<gguf::Table>>,
}

pub type Table = BTreeMap<String, Stored>;

/// Each as it lies in the file, open for reading.
pub fn tensors(name: &str, path: &Path) -> Result<Table> {
    Ok(Header::open(name, path)?.tensors)
}

impl Header {
    pub fn weights(&self) -> u64 {
        self.tensors.values().map(|stored| stored.count() as u64).sum()
    }

    /// The format follows from the file's name.
    pub fn of(file: &str, bytes: &dyn Bytes) -> Result<Self, Problem> {
        let mut start = [0; 8];
        if bytes.size() >= 8 && bytes.fill(0, &mut start).is_ok() && start == *b"version " {
            let message = format!("{file} is a Git LFS pointer, not the weights");
            return Err(Problem::new(message, "run `git lfs pull` there"));
        }
        let found = match file.rsplit('.').next() {
            Some("gguf") => gguf::Table::read(bytes).map(|table| (Table::new(), Some(Arc::new(table)))),
            Some("npz") => npz::read(bytes).map(|tensors| (tensors, None)),
            Some("bin" | "pth") => torch::read(bytes).map(|tensors| (tensors, None)),
            Some("pt") => torch::read_megatron(bytes).map(|tensors| (tensors, None)),
            _ => safetensors(bytes, u64::from_le_bytes(start)).map(|tensors| (tensors, None)),
        };
        let (tensors, gguf) = found.map_err(|cause| Problem::malformed(file, cause))?;
        Ok(Self { file: file.into(), tensors, gguf })
    }

    pub fn read(name: &str, path: &Path) -> Result<Self> {
        Ok(Self::of(name, &File::open(path).map_err(Error::io(path))?)?)
    }

    /// Keeps the file open, so that the tensors can be read.
    pub(crate) fn open(name: &str, path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let mut header = Self::of(name, &file)?;
        let shard = Arc::new(Shard::new(path.into(), file));
        header.tensors.values_mut().for_each(|stored| stored.shard = Some(shard.clone()));
        Ok(header)
    }
}

fn safetensors(bytes: &dyn Bytes, length: u64) -> Result<Table, String> {
    let size = bytes.size();
    if !(2..=MAX_HEADER_BYTES).contains(&length) || length + 8 > size {
        return Err("this is not a safetensors file, or its header is cut off".into());
    }
    let mut table = vec![0; length as usize];
    bytes.fill(8, &mut table).map_err(|cause| cause.to_string())?;
    // Deserializing also checks that the tensors tile the data and fit their shapes.
    let metadata: Metadata = serde_json::from_slice(&table).map_err(|cause| cause.to_string())?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    if expected != size {
        return Err(format!("the file has {size} bytes, but its header describes {expected}"));
    }
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        (name, Stored::new(info.dtype, info.shape.clone(), 8 + length + info.data_offsets.0 as u64))
    });
    Ok(tensors.collect())
}
