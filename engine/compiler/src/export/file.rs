//! Writes an artifact's files side by side, a few rows at a time.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use enginery_model::digest::Running;
use enginery_model::{Error, Result};
use rawzip::ZipArchiveWriter;
use serde_json::{Value, json};

use super::Source;
use super::tensor::Tensor;

pub struct File {
    /// Within the engine's folder.
    pub name: String,
    contents: Contents,
}

enum Contents {
    Text(String),
    /// With its header.
    Safetensors(Vec<u8>, Vec<Tensor>),
    /// What `torch.save` writes, with its pickle. Each tensor is a storage, named by its index.
    Torch(Vec<u8>, Vec<Tensor>),
}

impl File {
    pub(super) fn text(name: &str, text: String) -> Self {
        Self { name: name.into(), contents: Contents::Text(text) }
    }

    pub(super) fn json(name: &str, value: Value) -> Self {
        Self::text(name, format!("{value:#}\n"))
    }

    pub(super) fn safetensors(name: String, mut tensors: Vec<Tensor>) -> Self {
        // So that each is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        let (mut table, mut end) = (json!({ "__metadata__": { "format": "pt" } }), 0);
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

    pub(super) fn torch(name: String, pickle: Vec<u8>, tensors: Vec<Tensor>) -> Self {
        Self { name, contents: Contents::Torch(pickle, tensors) }
    }

    /// Without a zip archive's own records, and none for a text.
    pub fn weight_bytes(&self) -> u64 {
        match &self.contents {
            Contents::Text(_) => 0,
            Contents::Safetensors(start, tensors) | Contents::Torch(start, tensors) => {
                start.len() as u64 + tensors.iter().map(Tensor::bytes).sum::<u64>()
            }
        }
    }

    /// Returns its digest.
    fn write(&self, source: &Source, path: &Path, written: &AtomicU64) -> Result<String> {
        let created = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::File::create_new(path));
        let file = BufWriter::new(created.map_err(Error::io(path))?);
        let (mut out, failed) = (Digested { file, digest: Running::default(), written }, Error::io(path));
        let fill = |tensor: &Tensor, out: &mut dyn Write| {
            let mut count = 0;
            (tensor.fill)(source, &mut |bytes| {
                count += bytes.len() as u64;
                out.write_all(bytes).map_err(&failed)
            })?;
            assert_eq!(count, tensor.bytes(), "`{}` fills its shape", tensor.name);
            Ok(())
        };
        match &self.contents {
            Contents::Text(text) => out.write_all(text.as_bytes()).map_err(&failed)?,
            Contents::Safetensors(header, tensors) => {
                out.write_all(header).map_err(&failed)?;
                tensors.iter().try_for_each(|tensor| fill(tensor, &mut out))?;
            }
            Contents::Torch(pickle, tensors) => {
                let (mut zip, broken) =
                    (ZipArchiveWriter::new(&mut out), |cause| failed(io::Error::other(cause)));
                let mut add = |name: &str, fill: &dyn Fn(&mut dyn Write) -> Result<()>| -> Result<()> {
                    let name = format!("archive/{name}");
                    let (mut entry, config) = zip.new_file(name.as_str()).start().map_err(broken)?;
                    let mut data = config.wrap(&mut entry);
                    fill(&mut data)?;
                    let (_, descriptor) = data.finish().map_err(broken)?;
                    entry.finish(descriptor).map(drop).map_err(broken)
                };
                for (name, bytes) in
                    [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")]
                {
                    add(name, &|out| out.write_all(bytes).map_err(&failed))?;
                }
                for (index, tensor) in tensors.iter().enumerate() {
                    add(&format!("data/{index}"), &|out| fill(tensor, out))?;
                }
                zip.finish().map_err(broken)?;
            }
        }
        out.flush().map_err(&failed)?;
        Ok(out.digest.finish())
    }
}

struct Digested<'a> {
    file: BufWriter<fs::File>,
    digest: Running,
    written: &'a AtomicU64,
}

impl Write for Digested<'_> {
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

/// Writes `workers` files at a time, and returns their digests. `progress` hears the bytes written so far.
pub fn write(
    files: &[File],
    source: &Source,
    folder: &Path,
    workers: usize,
    progress: &mut dyn FnMut(u64),
) -> Result<BTreeMap<String, String>> {
    let (open, written, (sender, results)) = (&Mutex::new(files.iter()), &AtomicU64::new(0), channel());
    std::thread::scope(|scope| {
        for sender in vec![sender; workers.clamp(1, files.len())] {
            scope.spawn(move || {
                let next = || open.lock().unwrap().next();
                let done = std::iter::from_fn(next).map(|file| {
                    file.write(source, &folder.join(&file.name), written)
                        .map(|digest| (file.name.clone(), digest))
                });
                // Nobody listens after an error.
                let _ = { done }.try_for_each(|result| sender.send(result));
            });
        }
        let (mut digests, results) = (BTreeMap::new(), results);
        loop {
            match results.recv_timeout(Duration::from_millis(200)) {
                Ok(result) => digests.extend([result?]),
                Err(RecvTimeoutError::Timeout) => progress(written.load(Ordering::Relaxed)),
                Err(RecvTimeoutError::Disconnected) => return Ok(digests),
            }
        }
    })
}
