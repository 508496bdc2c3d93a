//! The folder in which a calibration keeps what it has done, so that a killed one goes on from its last layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use enginery_model::{Error, Problem, Result, Role};
use enginery_reference::Matrix;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Notes, Streams};

const REACHED: &str = "reached";
const ASIDE: &str = "aside";

/// It belongs to one calibration of one checkpoint to one set of forms.
pub struct Work {
    folder: PathBuf,
    is_unchanged: Box<dyn Fn() -> bool + Sync>,
    /// The files that were written. One that is lost must not pass for a role that needs none.
    written: Mutex<BTreeSet<String>>,
}

#[derive(Serialize, Deserialize)]
struct Reached {
    layers: usize,
    notes: Notes,
    /// With their sizes. A role without its file would be written without the scales that its neighbour has.
    files: BTreeMap<String, u64>,
}

pub(super) fn label(role: Role) -> String {
    format!("{role:?}")
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-")
}

impl Work {
    /// No progress is recorded unless the checkpoint `is_unchanged`: a later build would mix two models.
    pub fn open(folder: &Path, is_unchanged: impl Fn() -> bool + Sync + 'static) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        Ok(Self { folder: folder.into(), is_unchanged: Box::new(is_unchanged), written: Mutex::default() })
    }

    /// Fills `out` with the role's bytes from `offset` on, in the checkpoint's order of rows. False if it has none.
    pub fn read(&self, role: Role, offset: usize, out: &mut [u8]) -> Result<bool> {
        let path = self.folder.join(label(role));
        let is_written = self.written.lock().unwrap().contains(&label(role));
        match File::open(&path).and_then(|file| file.read_exact_at(out, offset as u64)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !is_written => Ok(false),
            other => other.map(|()| true).map_err(Error::io(&path)),
        }
    }

    pub(super) fn create(&self, role: Role) -> Result<(PathBuf, File)> {
        let path = self.folder.join(label(role));
        self.written.lock().unwrap().insert(label(role));
        Ok((path.clone(), File::create(&path).map_err(Error::io(&path))?))
    }

    pub(super) fn reach(&self, layers: usize, streams: &Streams, notes: &Notes) -> Result<()> {
        let matrices: Vec<_> = [&streams.original].into_iter().chain(&streams.rounded).collect();
        let files = self.files()?;
        if let Some(lost) = self.written.lock().unwrap().iter().find(|name| !files.contains_key(*name)) {
            return Err(Error::io(&self.folder.join(lost))(io::ErrorKind::NotFound.into()));
        }
        self.save(REACHED, &Reached { layers, notes: notes.clone(), files }, &matrices)
    }

    /// How many layers are done, and what they left.
    pub(super) fn reached(&self) -> Result<Option<(usize, Streams, Notes)>> {
        let found = self.files()?;
        Ok(self.load(REACHED)?.and_then(|(Reached { layers, notes, files }, matrices)| {
            files.iter().all(|(name, size)| found.get(name) == Some(size)).then_some(())?;
            self.written.lock().unwrap().extend(files.into_keys());
            let mut matrices = matrices.into_iter();
            Some((layers, Streams { original: matrices.next()?, rounded: matrices.next() }, notes))
        }))
    }

    fn files(&self) -> Result<BTreeMap<String, u64>> {
        let entries = fs::read_dir(&self.folder).map_err(Error::io(&self.folder))?.flatten();
        let files = entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len())));
        Ok(files.filter(|(name, _)| name != REACHED && name != ASIDE).collect())
    }

    /// Readers see the old contents or the new, also after a loss of power.
    pub(super) fn save(&self, name: &str, value: &impl Serialize, matrices: &[&Matrix]) -> Result<()> {
        if !(self.is_unchanged)() {
            return Err(Problem::new("the checkpoint changed during the calibration", "build again").into());
        }
        let (path, aside) = (self.folder.join(name), self.folder.join(ASIDE));
        let shapes: Vec<_> = matrices.iter().map(|matrix| (matrix.rows(), matrix.columns)).collect();
        let write = || -> io::Result<()> {
            let (mut file, head) = (File::create(&aside)?, serde_json::to_vec(&(value, shapes))?);
            file.write_all(&[&(head.len() as u64).to_le_bytes()[..], &head].concat())?;
            matrices.iter().try_for_each(|matrix| file.write_all(bytemuck::cast_slice(&matrix.values)))?;
            file.sync_data()?;
            fs::rename(&aside, &path)
        };
        write().map_err(Error::io(&aside))
    }

    /// `None` if there is no such file, or only a damaged one.
    pub(super) fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<(T, Vec<Matrix>)>> {
        let path = self.folder.join(name);
        let read = || -> io::Result<(T, Vec<Matrix>)> {
            let (mut file, mut length, mut head) = (File::open(&path)?, [0; 8], Vec::new());
            file.read_exact(&mut length)?;
            (&file).take(u64::from_le_bytes(length)).read_to_end(&mut head)?;
            let (value, shapes): (T, Vec<(usize, usize)>) = serde_json::from_slice(&head)?;
            let matrices = shapes.into_iter().map(|(rows, columns)| {
                let mut matrix = Matrix::zeros(rows, columns);
                file.read_exact(bytemuck::cast_slice_mut(&mut matrix.values)).map(|()| matrix)
            });
            Ok((value, matrices.collect::<io::Result<_>>()?))
        };
        use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        match read() {
            Err(cause) if matches!(cause.kind(), NotFound | InvalidData | UnexpectedEof) => Ok(None),
            other => other.map(Some).map_err(Error::io(&path)),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    pub(super) fn remove(&self, name: &str) {
        // It goes with the folder otherwise.
        let _ = fs::remove_file(self.folder.join(name));
    }
}

#[test]
fn a_file_that_is_lost_is_an_error_also_after_a_resumption() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [(); 2].map(|()| Work::open(folder.path(), || true).unwrap());
    let (path, _) = first.create(Role::Embedding).unwrap();
    let (streams, notes) = (Streams { original: Matrix::zeros(1, 1), rounded: None }, Notes::default());
    first.reach(1, &streams, &notes).unwrap();
    assert!(second.reached().unwrap().is_some());
    fs::remove_file(path).unwrap();
    for work in [first, second] {
        assert!(work.read(Role::Embedding, 0, &mut []).is_err() && work.reach(2, &streams, &notes).is_err());
        assert!(!work.read(Role::FinalNorm, 0, &mut []).unwrap());
    }
}
