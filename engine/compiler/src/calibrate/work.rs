//! The folder in which a calibration keeps what it has done, so that a killed one resumes after its last layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use enginery_model::{Error, Problem, Result, Role};
use enginery_reference::{Matrix, Stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::notes::CalibrationFindings;
use super::roles::label;

const PROGRESS_FILE: &str = "reached";
/// A file is written under this name, and then renamed.
const TEMPORARY_FILE: &str = "aside";

/// A folder belongs to one calibration of one checkpoint to one set of targets.
pub struct WorkFolder {
    folder: PathBuf,
    is_unchanged: Box<dyn Fn() -> bool + Sync>,
    /// The names of the files that were written for roles. They tell a file that was lost from one that was never
    /// written, because the calibration left its role unchanged.
    written: Mutex<BTreeSet<String>>,
}

/// The input of the next block.
pub(super) struct ResidualStreams {
    pub original: Stream,
    /// The stream of the model as quantized so far. It is tracked only if drift is corrected.
    pub quantized: Option<Stream>,
}

/// A new file for a role's bytes.
pub(super) struct RoleFile {
    pub path: PathBuf,
    pub file: File,
}

/// What [`WorkFolder::save`] was given.
pub(super) struct Snapshot<T> {
    pub value: T,
    pub matrices: Vec<Matrix>,
}

pub(super) struct ResumePoint {
    pub finished_layers: usize,
    pub streams: ResidualStreams,
    pub notes: CalibrationFindings,
}

#[derive(Serialize, Deserialize)]
struct SavedProgress {
    layers: usize,
    /// How many of the saved matrices are those of the original stream.
    original_matrices: usize,
    notes: CalibrationFindings,
    /// The size of each file, so that a lost or cut one is noticed on resuming. A role that fell back to the
    /// checkpoint's weights would lack the scales that are folded into its neighbour.
    files: BTreeMap<String, u64>,
}

impl WorkFolder {
    /// Opens the folder, and creates it if needed. Progress is saved only while `is_unchanged` says that the checkpoint
    /// has not changed, since a later build would otherwise resume with a mix of two models.
    pub fn open(folder: &Path, is_unchanged: impl Fn() -> bool + Sync + 'static) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        Ok(Self { folder: folder.into(), is_unchanged: Box::new(is_unchanged), written: Mutex::default() })
    }

    /// Fills `out` with the role's bytes from `offset` on, in the checkpoint's order of rows. Returns false if the
    /// calibration has not changed the role.
    pub fn read(&self, role: Role, offset: usize, out: &mut [u8]) -> Result<bool> {
        let path = self.folder.join(label(role));
        let is_written = self.written.lock().unwrap().contains(&label(role));
        match File::open(&path).and_then(|file| file.read_exact_at(out, offset as u64)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !is_written => Ok(false),
            Err(cause) => Err(Error::io(&path)(cause)),
            Ok(()) => Ok(true),
        }
    }

    pub(super) fn create_role_file(&self, role: Role) -> Result<RoleFile> {
        let path = self.folder.join(label(role));
        self.written.lock().unwrap().insert(label(role));
        let file = File::create(&path).map_err(Error::io(&path))?;
        Ok(RoleFile { path, file })
    }

    pub(super) fn save_progress(
        &self,
        layers: usize,
        streams: &ResidualStreams,
        notes: &CalibrationFindings,
    ) -> Result<()> {
        let files = self.file_sizes()?;
        if let Some(lost) = self.written.lock().unwrap().iter().find(|name| !files.contains_key(*name)) {
            return Err(Error::io(&self.folder.join(lost))(io::ErrorKind::NotFound.into()));
        }
        let mut matrices = streams.original.matrices();
        let progress =
            SavedProgress { layers, original_matrices: matrices.len(), notes: notes.clone(), files };
        matrices.extend(streams.quantized.iter().flat_map(Stream::matrices));
        self.save(PROGRESS_FILE, &progress, &matrices)
    }

    /// Returns `None` if no progress was saved, or if a file that it relies on is lost or has another size.
    pub(super) fn load_progress(&self) -> Result<Option<ResumePoint>> {
        let sizes = self.file_sizes()?;
        let Some(Snapshot { value: saved, mut matrices }) = self.load::<SavedProgress>(PROGRESS_FILE)? else {
            return Ok(None);
        };
        if saved.files.iter().any(|(name, size)| sizes.get(name) != Some(size)) {
            return Ok(None);
        }
        self.written.lock().unwrap().extend(saved.files.into_keys());
        let quantized =
            Stream::from_matrices(matrices.split_off(saved.original_matrices.min(matrices.len())));
        let Some(original) = Stream::from_matrices(matrices) else { return Ok(None) };
        let streams = ResidualStreams { original, quantized };
        Ok(Some(ResumePoint { finished_layers: saved.layers, streams, notes: saved.notes }))
    }

    fn file_sizes(&self) -> Result<BTreeMap<String, u64>> {
        let mut sizes = BTreeMap::new();
        for entry in fs::read_dir(&self.folder).map_err(Error::io(&self.folder))?.flatten() {
            let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata()) else {
                continue;
            };
            if name != PROGRESS_FILE && name != TEMPORARY_FILE {
                sizes.insert(name, metadata.len());
            }
        }
        Ok(sizes)
    }

    /// Replaces a file atomically: readers see the old contents or the new, even after a loss of power.
    pub(super) fn save(&self, name: &str, value: &impl Serialize, matrices: &[&Matrix]) -> Result<()> {
        if !(self.is_unchanged)() {
            return Err(Problem::new("the checkpoint changed during the calibration", "build again").into());
        }
        let temporary = self.folder.join(TEMPORARY_FILE);
        write_snapshot(&temporary, value, matrices).map_err(Error::io(&temporary))?;
        fs::rename(&temporary, self.folder.join(name)).map_err(Error::io(&temporary))
    }

    /// Returns `None` if there is no such file, or only a damaged one.
    pub(super) fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<Snapshot<T>>> {
        use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        let path = self.folder.join(name);
        match read_snapshot(&path) {
            Ok(snapshot) => Ok(Some(snapshot)),
            Err(cause) if matches!(cause.kind(), NotFound | InvalidData | UnexpectedEof) => Ok(None),
            Err(cause) => Err(Error::io(&path)(cause)),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    pub(super) fn remove(&self, name: &str) {
        // If this fails, the file is removed later with the folder.
        let _ = fs::remove_file(self.folder.join(name));
    }
}

/// A snapshot is the length of its header, a JSON header with `value` and the matrices' shapes, and their values.
fn write_snapshot(path: &Path, value: &impl Serialize, matrices: &[&Matrix]) -> io::Result<()> {
    let shapes: Vec<_> = matrices.iter().map(|matrix| (matrix.rows(), matrix.columns)).collect();
    let header = serde_json::to_vec(&(value, shapes))?;
    let mut file = File::create(path)?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for matrix in matrices {
        file.write_all(bytemuck::cast_slice(&matrix.values))?;
    }
    file.sync_data()
}

fn read_snapshot<T: DeserializeOwned>(path: &Path) -> io::Result<Snapshot<T>> {
    let mut file = File::open(path)?;
    let mut header_length = [0; 8];
    file.read_exact(&mut header_length)?;
    let mut header = Vec::new();
    (&file).take(u64::from_le_bytes(header_length)).read_to_end(&mut header)?;
    let (value, shapes): (T, Vec<(usize, usize)>) = serde_json::from_slice(&header)?;
    let mut matrices = Vec::new();
    for (rows, columns) in shapes {
        let mut matrix = Matrix::zeros(rows, columns);
        file.read_exact(bytemuck::cast_slice_mut(&mut matrix.values))?;
        matrices.push(matrix);
    }
    Ok(Snapshot { value, matrices })
}

#[test]
fn a_file_that_is_lost_is_an_error_also_after_a_resumption() {
    let folder = tempfile::tempdir().unwrap();
    let first = WorkFolder::open(folder.path(), || true).unwrap();
    let resumed = WorkFolder::open(folder.path(), || true).unwrap();
    let path = first.create_role_file(Role::Embedding).unwrap().path;
    let streams = ResidualStreams { original: Stream::new(Matrix::zeros(1, 1)), quantized: None };
    first.save_progress(1, &streams, &CalibrationFindings::default()).unwrap();
    assert!(resumed.load_progress().unwrap().is_some());
    fs::remove_file(path).unwrap();
    for work in [first, resumed] {
        assert!(work.read(Role::Embedding, 0, &mut []).is_err());
        assert!(work.save_progress(2, &streams, &CalibrationFindings::default()).is_err());
        assert!(!work.read(Role::FinalNorm, 0, &mut []).unwrap());
    }
}
