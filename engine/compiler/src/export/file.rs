//! Writes an artifact's files side by side, a few rows at a time.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use enginery_model::digest::Hasher;
use enginery_model::{Error, Result};
use rawzip::ZipArchiveWriter;
use serde_json::{Value, json};

use super::source::ExportWeights;
use super::tensor::ExportTensor;

/// A file of an export. Its tensors are computed only when it is written.
pub struct ExportFile {
    /// The path within the engine's folder.
    pub name: String,
    contents: Contents,
}

enum Contents {
    Text(String),
    /// The header, and the tensors that follow it.
    Safetensors(Vec<u8>, Vec<ExportTensor>),
    /// The pickle and the tensors of `torch.save`'s zip archive. Each tensor is a storage, named by its index.
    Torch(Vec<u8>, Vec<ExportTensor>),
}

impl ExportFile {
    pub(super) fn text(name: &str, text: String) -> Self {
        Self { name: name.into(), contents: Contents::Text(text) }
    }

    pub(super) fn json(name: &str, value: Value) -> Self {
        Self::text(name, format!("{value:#}\n"))
    }

    pub(super) fn safetensors(name: String, mut tensors: Vec<ExportTensor>) -> Self {
        // With the widest types first, every tensor is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        let mut table = json!({ "__metadata__": { "format": "pt" } });
        let mut end = 0;
        for tensor in &tensors {
            let offsets = [end, end + tensor.bytes()];
            table[&tensor.name] =
                json!({ "dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets });
            end = offsets[1];
        }
        let mut table = table.to_string().into_bytes();
        table.resize(table.len().next_multiple_of(8), b' ');
        let header = [&(table.len() as u64).to_le_bytes()[..], &table].concat();
        Self { name, contents: Contents::Safetensors(header, tensors) }
    }

    pub(super) fn torch(name: String, pickle: Vec<u8>, tensors: Vec<ExportTensor>) -> Self {
        Self { name, contents: Contents::Torch(pickle, tensors) }
    }

    /// The file's size without a zip archive's own records. It is zero for a text file.
    pub fn weight_bytes(&self) -> u64 {
        match &self.contents {
            Contents::Text(_) => 0,
            Contents::Safetensors(start, tensors) | Contents::Torch(start, tensors) => {
                start.len() as u64 + tensors.iter().map(ExportTensor::bytes).sum::<u64>()
            }
        }
    }

    /// Writes the file, and returns its digest.
    fn write(&self, source: &ExportWeights, path: &Path, written: &AtomicU64) -> Result<String> {
        fs::create_dir_all(path.with_file_name("")).map_err(Error::io(path))?;
        let file = BufWriter::new(fs::File::create_new(path).map_err(Error::io(path))?);
        let mut out = DigestingWriter { file, digest: Hasher::default(), written };
        match &self.contents {
            Contents::Text(text) => out.write_all(text.as_bytes()).map_err(Error::io(path))?,
            Contents::Safetensors(header, tensors) => {
                out.write_all(header).map_err(Error::io(path))?;
                for tensor in tensors {
                    write_tensor(tensor, source, &mut out, path)?;
                }
            }
            Contents::Torch(pickle, tensors) => write_torch_archive(pickle, tensors, source, &mut out, path)?,
        }
        out.flush().map_err(Error::io(path))?;
        Ok(out.digest.finish())
    }
}

fn write_tensor(
    tensor: &ExportTensor,
    source: &ExportWeights,
    out: &mut dyn Write,
    path: &Path,
) -> Result<()> {
    let mut count = 0;
    (tensor.fill)(source, &mut |bytes| {
        count += bytes.len() as u64;
        out.write_all(bytes).map_err(Error::io(path))
    })?;
    assert_eq!(count, tensor.bytes(), "`{}` fills its shape", tensor.name);
    Ok(())
}

fn write_torch_archive(
    pickle: &[u8],
    tensors: &[ExportTensor],
    source: &ExportWeights,
    out: impl Write,
    path: &Path,
) -> Result<()> {
    let mut zip = ZipArchiveWriter::new(out);
    let zip_error = |cause| Error::io(path)(io::Error::other(cause));
    let mut add_entry = |name: &str, fill: &dyn Fn(&mut dyn Write) -> Result<()>| -> Result<()> {
        let name = format!("archive/{name}");
        let (mut entry, config) = zip.new_file(name.as_str()).start().map_err(zip_error)?;
        let mut data = config.wrap(&mut entry);
        fill(&mut data)?;
        let (_, descriptor) = data.finish().map_err(zip_error)?;
        entry.finish(descriptor).map_err(zip_error)?;
        Ok(())
    };
    for (name, bytes) in [("data.pkl", pickle), ("byteorder", b"little"), ("version", b"3\n")] {
        add_entry(name, &|out| out.write_all(bytes).map_err(Error::io(path)))?;
    }
    for (index, tensor) in tensors.iter().enumerate() {
        add_entry(&format!("data/{index}"), &|out| write_tensor(tensor, source, out, path))?;
    }
    zip.finish().map_err(zip_error)?;
    Ok(())
}

/// Hashes and counts the bytes on their way to a file.
struct DigestingWriter<'a> {
    file: BufWriter<fs::File>,
    digest: Hasher,
    written: &'a AtomicU64,
}

impl Write for DigestingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.digest.update(&bytes[..count]);
        self.written.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Writes `workers` files at a time, and returns their digests. `progress` gets the bytes written so far.
pub fn write(
    files: &[ExportFile],
    source: &ExportWeights,
    folder: &Path,
    workers: usize,
    progress: &mut dyn FnMut(u64),
) -> Result<BTreeMap<String, String>> {
    let queue = &Mutex::new(files.iter());
    let written = &AtomicU64::new(0);
    std::thread::scope(|scope| {
        let (sender, results) = channel();
        for sender in vec![sender; workers.clamp(1, files.len())] {
            scope.spawn(move || {
                let next_file = || queue.lock().unwrap().next();
                while let Some(file) = next_file() {
                    let digest = file.write(source, &folder.join(&file.name), written);
                    // The receiver is dropped at the first error, which stops the other workers.
                    if sender.send((file.name.clone(), digest)).is_err() {
                        break;
                    }
                }
            });
        }
        let mut digests = BTreeMap::new();
        loop {
            match results.recv_timeout(Duration::from_millis(200)) {
                Ok((name, digest)) => {
                    digests.insert(name, digest?);
                }
                Err(RecvTimeoutError::Timeout) => progress(written.load(Ordering::Relaxed)),
                Err(RecvTimeoutError::Disconnected) => return Ok(digests),
            }
        }
    })
}
