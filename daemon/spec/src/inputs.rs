//! The other files that a spec names.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use enginery_model::files::read_limited;
use enginery_model::{Files, Problem};

pub const MAX_SPEC_BYTES: u64 = 1 << 20;

pub struct Inputs<'a> {
    spec: &'a Path,
    /// The files of the commit that the spec comes from, as a canonical path.
    commit: Option<&'a Path>,
    pub named: Vec<PathBuf>,
}

impl<'a> Inputs<'a> {
    pub fn new(spec: &'a Path, commit: Option<&'a Path>) -> Self {
        Self { spec, commit, named: Vec::new() }
    }

    /// A commit's spec cannot name the host's files: a template would show them to whoever asks.
    pub fn file(&mut self, named: &str) -> Result<PathBuf, Problem> {
        let path = self.resolve(named);
        if self.commit.is_some() && !is_relative(named) {
            return Err(leaves_commit());
        }
        confine(&path, self.commit).map(|()| path)
    }

    pub fn text(&mut self, named: &str, limit: u64) -> Result<String, Problem> {
        let text = text_of(&self.file(named)?, limit)?;
        if text.trim().is_empty() {
            return Err(Problem::new("the file is empty", "fill it, or remove the key"));
        }
        Ok(text)
    }

    /// Weights seldom live in git, so an absolute folder is the host's.
    pub fn folder(&mut self, named: &str, file: Option<&str>) -> Result<PathBuf, Problem> {
        let folder = self.resolve(named);
        if self.commit.is_some() && is_relative(named) {
            confine(&folder, self.commit)?;
            let files = Files::around(&folder, file).unwrap_or_default();
            files.0.values().try_for_each(|file| confine(file, self.commit))?;
        }
        self.named.extend(file.map(|file| folder.join(file)));
        Ok(folder.canonicalize().unwrap_or(folder))
    }

    fn resolve(&mut self, named: &str) -> PathBuf {
        let path = enginery_base::host::beside(self.spec, named);
        let path = std::path::absolute(&path).unwrap_or(path);
        self.named.push(path.clone());
        path
    }
}

pub fn is_relative(named: &str) -> bool {
    !named.starts_with('/') && !named.starts_with("~/")
}

/// Each step of the path must stay inside, so the answer tells nothing of what lies outside.
pub fn confine(path: &Path, commit: Option<&Path>) -> Result<(), Problem> {
    let Some(commit) = commit else { return Ok(()) };
    let mut steps = path.ancestors().take_while(|step| *step != commit);
    let strays =
        |step: &Path| step.canonicalize().map_or(step.is_symlink(), |real| !real.starts_with(commit));
    if steps.any(strays) { Err(leaves_commit()) } else { Ok(()) }
}

fn leaves_commit() -> Problem {
    Problem::new("the path leaves the commit", "commit the file, and name it relative to the spec")
}

/// A text file as people save it: UTF-8 or UTF-16, with or without a byte order mark, with any line ends.
pub fn text_of(path: &Path, limit: u64) -> Result<String, Problem> {
    let bytes = read_limited(path, "cannot be read", limit).map_err(|error| match error {
        enginery_model::Error::Problem(problem) => problem,
        enginery_model::Error::Io { source, .. } => unreadable(source),
    })?;
    decode(&bytes)
}

/// The same for its first `limit` bytes. Also tells whether more follow.
pub fn start_of(path: &Path, limit: u64) -> Result<(String, bool), Problem> {
    if !path.metadata().is_ok_and(|file| file.is_file() && file.len() > limit) {
        return Ok((text_of(path, limit)?, false));
    }
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)).map_err(unreadable)?;
    // The limit may fall within a character.
    let without = |last: usize| decode(&bytes[..bytes.len().saturating_sub(last)]);
    Ok(((1..4).fold(without(0), |text, last| text.or_else(|_| without(last)))?, true))
}

fn unreadable(cause: std::io::Error) -> Problem {
    Problem::new(format!("cannot be read: {cause}"), "check the path and its permissions")
}

fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    // The YAML parser would take a NUL for the end of the file.
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Problem::new("the file is not UTF-8 text", "save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
