//! A GGUF that another tool made. One file is copied as it is; the parts of a split one are joined.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use enginery_model::digest::Running;
use enginery_model::header::gguf::{Table, Tensor};
use enginery_model::{Error, Problem, Result};

use super::header::Metadata;

/// The headers of a file's parts, in their order.
pub struct Ready<'a>(pub Vec<&'a Table>);

impl Ready<'_> {
    /// The size of the finished file.
    pub fn bytes(&self) -> u64 {
        match self.0[..] {
            [only] => only.data.end,
            _ => self.header().len() as u64 + self.0.iter().map(|part| self.padded(part)).sum::<u64>(),
        }
    }

    fn padded(&self, part: &Table) -> u64 {
        (part.data.end - part.data.start).next_multiple_of(self.0[0].alignment)
    }

    fn header(&self) -> Vec<u8> {
        let (mut metadata, mut tensors, mut start) = (Metadata::default(), Vec::new(), 0);
        self.0[0]
            .keys
            .iter()
            .filter(|key| !key.name.starts_with("split."))
            .for_each(|key| metadata.copy(&key.bytes));
        for part in &self.0 {
            tensors.extend(
                part.tensors
                    .iter()
                    .map(|tensor| Tensor { offset: tensor.offset.saturating_add(start), ..tensor.clone() }),
            );
            start += self.padded(part);
        }
        metadata.into_header(&tensors, self.0[0].alignment as usize)
    }

    /// Writes the file from the parts at `paths`, and returns its digest.
    pub fn write(&self, paths: &[&Path], path: &Path, progress: &mut dyn FnMut(u64)) -> Result<String> {
        let (mut file, mut digest) = (File::create_new(path).map_err(Error::io(path))?, Running::default());
        let (mut written, mut buffer, is_split) = (0, vec![0; 8 << 20], self.0.len() > 1);
        let mut write = |bytes: &[u8]| {
            digest.update(bytes);
            written += bytes.len() as u64;
            progress(written);
            file.write_all(bytes).map_err(Error::io(path))
        };
        if is_split {
            write(&self.header())?;
        }
        for (part, from) in self.0.iter().zip(paths) {
            let (mut source, start) =
                (File::open(from).map_err(Error::io(from))?, if is_split { part.data.start } else { 0 });
            source.seek(SeekFrom::Start(start)).map_err(Error::io(from))?;
            for at in (start..part.data.end).step_by(buffer.len()) {
                let count = buffer.len().min((part.data.end - at) as usize);
                source.read_exact(&mut buffer[..count]).map_err(Error::io(from))?;
                write(&buffer[..count])?;
            }
            if is_split {
                write(&vec![0; (self.padded(part) - (part.data.end - start)) as usize])?;
            }
        }
        Ok(digest.finish())
    }

    /// Are these all the parts of one file?
    pub fn check_parts(&self) -> Result<(), Problem> {
        let number = |part: &Table, key: &str| part.get(&format!("split.{key}")).as_u64();
        let (count, tensors) =
            (self.0.len() as u64, self.0.iter().map(|part| part.tensors.len() as u64).sum());
        let fits = self.0.iter().zip(0..).all(|(part, index)| {
            number(part, "no").unwrap_or(0) == index
                && number(part, "count").unwrap_or(1).max(1) == count
                && number(part, "tensors.count").unwrap_or(tensors) == tensors
        });
        let hint = "get all parts of one file, under the names that their publisher gave them";
        fits.then_some(()).ok_or(Problem::new(
            format!("`model.file`: the GGUF is split, and its {count} files here are not its parts"),
            hint,
        ))
    }
}
