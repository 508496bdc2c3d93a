//! A GGUF that another tool made. One file is copied as it is; the parts of a split one are joined.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use enginery_model::digest::Hasher;
use enginery_model::header::gguf::{GgufMetadata, GgufTensorInfo};
use enginery_model::{Error, Problem, Result};

use super::header::Metadata;

/// The headers of a file's parts, in their order.
pub struct PrebuiltGguf<'a>(pub Vec<&'a GgufMetadata>);

impl PrebuiltGguf<'_> {
    /// The size of the finished file.
    pub fn bytes(&self) -> u64 {
        match self.0[..] {
            [only] => only.data.end,
            _ => {
                self.joined_header().len() as u64
                    + self.0.iter().map(|part| self.padded_data_bytes(part)).sum::<u64>()
            }
        }
    }

    fn padded_data_bytes(&self, part: &GgufMetadata) -> u64 {
        (part.data.end - part.data.start).next_multiple_of(self.0[0].alignment)
    }

    fn joined_header(&self) -> Vec<u8> {
        let mut metadata = Metadata::default();
        for key in &self.0[0].keys {
            if !key.name.starts_with("split.") {
                metadata.copy(&key.bytes);
            }
        }
        let mut tensors = Vec::new();
        let mut part_start = 0;
        for part in &self.0 {
            for tensor in &part.tensors {
                tensors.push(GgufTensorInfo {
                    offset: tensor.offset.saturating_add(part_start),
                    ..tensor.clone()
                });
            }
            part_start += self.padded_data_bytes(part);
        }
        metadata.into_header(&tensors, self.0[0].alignment as usize)
    }

    /// Writes the file from the parts at `paths`, and returns its digest.
    pub fn write(&self, paths: &[&Path], path: &Path, progress: &mut dyn FnMut(u64)) -> Result<String> {
        let mut file = File::create_new(path).map_err(Error::io(path))?;
        let mut digest = Hasher::default();
        let mut written = 0;
        let mut buffer = vec![0; 8 << 20];
        let is_split = self.0.len() > 1;
        let mut write = |bytes: &[u8]| {
            digest.update(bytes);
            written += bytes.len() as u64;
            progress(written);
            file.write_all(bytes).map_err(Error::io(path))
        };
        if is_split {
            write(&self.joined_header())?;
        }
        for (part, from) in self.0.iter().zip(paths) {
            let mut source = File::open(from).map_err(Error::io(from))?;
            let start = if is_split { part.data.start } else { 0 };
            source.seek(SeekFrom::Start(start)).map_err(Error::io(from))?;
            for offset in (start..part.data.end).step_by(buffer.len()) {
                let count = buffer.len().min((part.data.end - offset) as usize);
                source.read_exact(&mut buffer[..count]).map_err(Error::io(from))?;
                write(&buffer[..count])?;
            }
            if is_split {
                write(&vec![0; (self.padded_data_bytes(part) - (part.data.end - start)) as usize])?;
            }
        }
        Ok(digest.finish())
    }

    /// Checks that these are all the parts of one file, in order.
    pub fn check_parts(&self) -> Result<(), Problem> {
        let number = |part: &GgufMetadata, key: &str| part.get(&format!("split.{key}")).as_u64();
        let count = self.0.len() as u64;
        let tensors = self.0.iter().map(|part| part.tensors.len() as u64).sum();
        let fits = self.0.iter().zip(0..).all(|(part, index)| {
            number(part, "no").unwrap_or(0) == index
                && number(part, "count").unwrap_or(1).max(1) == count
                && number(part, "tensors.count").unwrap_or(tensors) == tensors
        });
        let hint = "get all parts of one file, under the names that their publisher gave them";
        if fits {
            return Ok(());
        }
        Err(Problem::new(
            format!("`model.file`: the GGUF is split, and its {count} files here are not its parts"),
            hint,
        ))
    }
}
