//! A model as its ranks hold it. Each multiplies its own part of the input with its own part of a matrix, and rounds as
//! its kernels would. KV heads that ranks repeat count as so many heads, so each query meets those of its own rank.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use enginery_model::header::{self, Stored};
use enginery_model::{Description, Part, Problem, Result, Role, Weights};
use enginery_reference::{Matrix, Probe, Rounding, Routed, product};
use safetensors::Dtype;
use serde_json::Value;

use crate::rows::Decoded;

pub const HINT: &str =
    "the engine's files are damaged or were written wrongly; rebuild it, and report this if it repeats";
/// FP8 has four significant bits, but errs by less than a grid of as many would.
pub const FP8_BITS: i32 = 6;
/// Values that are compared at once.
const BAND: usize = 1 << 20;

/// Fills its slice with whole rows, from the given one on.
type Read = Arc<dyn Fn(usize, &mut [f32]) -> Result<()> + Send + Sync>;

/// A tensor of one rank, decoded. A vector's values count as its rows.
#[derive(Clone)]
pub struct Held {
    pub name: String,
    pub read: Read,
    /// Unless it is a float.
    pub bits: Option<i32>,
    pub input: Option<Rounding>,
}

/// Rows of a held tensor from `first` on, and where they lie in their role.
struct Shard {
    held: Held,
    first: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

pub struct Ranks {
    pub model: Description,
    dtype: Dtype,
    shards: HashMap<Role, Vec<Shard>>,
    /// Shards that lie where an earlier one does, with its index.
    copies: Vec<(Role, usize, Shard)>,
    caches: HashMap<(usize, Part), Rounding>,
}

pub fn damaged(message: String) -> Problem {
    Problem::new(message, HINT)
}

pub fn dtype(name: &Value) -> Result<Dtype, Problem> {
    match name.as_str() {
        Some("float16") => Ok(Dtype::F16),
        Some("bfloat16") => Ok(Dtype::BF16),
        Some("float32") => Ok(Dtype::F32),
        _ => Err(damaged(format!("the engine's float type is {name}"))),
    }
}

pub fn describe(config: Value) -> Result<Description, Problem> {
    Description::of_config(config.as_object().cloned().unwrap_or_default())
        .map_err(|mut all| all.swap_remove(0))
}

/// One of `count` equal parts of `0..size`.
pub fn part(size: usize, index: usize, count: usize) -> Range<usize> {
    index * (size / count)..(index + 1) * (size / count)
}

/// A file whose tensors are taken out one by one, each with the shape and the type that its runtime expects.
pub struct Table {
    file: String,
    tensors: header::Table,
}

impl Table {
    pub fn open(folder: &Path, file: &str) -> Result<Self> {
        if !folder.join(file).is_file() {
            return Err(damaged(format!("{file} is missing")).into());
        }
        Ok(Self { file: file.into(), tensors: header::tensors(file, &folder.join(file))? })
    }

    pub fn take(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Stored, Problem> {
        match self.tensors.remove(name) {
            Some(found) if found.dtype == dtype && found.shape == shape => Ok(found),
            Some(Stored { dtype: other, shape: found, .. }) => Err(damaged(format!(
                "`{name}` in {} is {other:?} {found:?}, not {dtype:?} {shape:?}",
                self.file
            ))),
            None => Err(damaged(format!("{} lacks `{name}`", self.file))),
        }
    }

    /// All values of a small tensor.
    pub fn values(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Vec<f32>> {
        let stored = self.take(name, dtype, shape)?;
        stored.rows(0, stored.count())
    }

    pub fn floats(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Held, Problem> {
        self.take(name, dtype, shape).map(|stored| self.held(name, stored))
    }

    pub fn held(&self, name: &str, stored: Stored) -> Held {
        let read =
            move |first, out: &mut [f32]| stored.rows(first, out.len()).map(|all| out.copy_from_slice(&all));
        Held { name: format!("{}: {name}", self.file), read: Arc::new(read), bits: None, input: None }
    }

    pub fn finish(self) -> Result<()> {
        let unused = self.tensors.keys().next();
        unused.map_or(Ok(()), |name| {
            Err(damaged(format!("{} has `{name}`, which no rank uses", self.file)).into())
        })
    }
}

impl Held {
    /// With each row changed as it is read. `change` gets the row's index too.
    pub fn changed(
        self,
        width: usize,
        change: impl Fn(usize, &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let plain = self.read;
        let read = move |first, out: &mut [f32]| {
            plain(first, out)?;
            (first..).zip(out.chunks_mut(width)).try_for_each(|(row, values)| change(row, values))
        };
        Self { read: Arc::new(read), ..self }
    }
}

impl Shard {
    fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.columns.len()];
        (self.held.read)(self.first + rows.start - self.rows.start, &mut values).map(|()| values)
    }
}

impl Ranks {
    pub fn new(model: Description, dtype: Dtype) -> Self {
        Self { model, dtype, shards: HashMap::new(), copies: Vec::new(), caches: HashMap::new() }
    }

    pub fn size(&self, role: Role) -> (usize, usize) {
        let (rows, columns) = self.model.shape(role);
        if role.is_vector() { (columns, 1) } else { (rows, columns) }
    }

    /// The held tensor's rows from `first` on are these of the role. Rows past its end are padding.
    pub fn add(
        &mut self,
        role: Role,
        (held, first): (&Held, usize),
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let rows = rows.start..rows.end.min(self.size(role).0);
        let (shard, all) =
            (Shard { held: held.clone(), first, rows, columns }, self.shards.entry(role).or_default());
        match all.iter().position(|other| other.rows == shard.rows && other.columns == shard.columns) {
            _ if shard.rows.is_empty() => {}
            Some(index) => self.copies.push((role, index, shard)),
            None => all.push(shard),
        }
    }

    pub fn add_whole(&mut self, role: Role, held: &Held) {
        let (rows, columns) = self.size(role);
        self.add(role, (held, 0), 0..rows, 0..columns);
    }

    /// Adds equal parts of these roles' rows, which lie in turn from `first` on. Returns the row after them.
    pub fn add_rows(
        &mut self,
        roles: &[Role],
        (held, first): (&Held, usize),
        (index, count): (usize, usize),
    ) -> usize {
        roles.iter().fold(first, |first, role| {
            let (rows, columns) = self.size(*role);
            self.add(*role, (held, first), part(rows, index, count), 0..columns);
            first + rows / count
        })
    }

    pub fn add_columns(&mut self, role: Role, place: (&Held, usize), (index, count): (usize, usize)) {
        let (rows, columns) = self.size(role);
        self.add(role, place, 0..rows, part(columns, index, count));
    }

    pub fn add_cache(&mut self, layer: usize, part: Part, rounding: Rounding) -> Result<(), Problem> {
        match self.caches.insert((layer, part), rounding).filter(|other| *other != rounding) {
            Some(_) => Err(damaged(format!("the ranks scale the KV cache of layer {layer} differently"))),
            None => Ok(()),
        }
    }

    pub fn require_whole(&self) -> Result<()> {
        let held = |role: &Role| -> usize {
            self.shards
                .get(role)
                .into_iter()
                .flatten()
                .map(|shard| shard.rows.len() * shard.columns.len())
                .sum()
        };
        match self.model.roles().find(|role| held(role) != self.size(*role).0 * self.size(*role).1) {
            Some(role) => Err(damaged(format!("the ranks do not hold all of {role:?} once")).into()),
            None => Ok(()),
        }
    }

    /// A tensor that several ranks hold, and that is not the same on all.
    pub fn unequal_copy(&self) -> Result<Option<String>> {
        for (role, index, copy) in &self.copies {
            let (first, step) = (&self.shards[role][*index], BAND.div_ceil(copy.columns.len()));
            for rows in copy.rows.clone().step_by(step).map(|row| row..copy.rows.end.min(row + step)) {
                if copy.read(rows.clone())? != first.read(rows)? || copy.held.input != first.held.input {
                    return Ok(Some(format!("`{}` is no copy of `{}`", copy.held.name, first.held.name)));
                }
            }
        }
        Ok(None)
    }

    /// The checkpoint with the ranks' KV heads and head.
    pub fn expected<'a>(&'a self, checkpoint: &'a dyn Weights) -> impl Weights + 'a {
        Repeated { checkpoint, model: &self.model }
    }
}

impl Weights for Ranks {
    fn description(&self) -> &Description {
        &self.model
    }

    fn name(&self, role: Role) -> String {
        let all = &self.shards[&role];
        format!("{}{}", all[0].held.name, if all.len() > 1 { ", joined with the other ranks'" } else { "" })
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let width = self.size(role).1;
        for shard in &self.shards[&role] {
            let rows = shard.rows.start.max(first_row)..shard.rows.end.min(first_row + out.len() / width);
            if !rows.is_empty() {
                let places = out.chunks_mut(width).skip(rows.start - first_row);
                let values = shard.read(rows)?;
                let parts = places.zip(values.chunks(shard.columns.len()));
                parts.for_each(|(place, part)| place[shard.columns.clone()].copy_from_slice(part));
            }
        }
        Ok(())
    }
}

impl Decoded for Ranks {
    /// A router of float32 counts like the norm whose scales it has.
    fn precision(&self, role: Role) -> Result<i32> {
        Ok(self.shards[&role][0].held.bits.unwrap_or(match self.dtype {
            Dtype::BF16 => 8,
            Dtype::F16 => 11,
            _ => 23,
        }))
    }

    fn is_quantized(&self, role: Role) -> bool {
        self.shards[&role][0].held.bits.is_some()
    }
}

impl Probe for Ranks {
    fn product(&self, role: Role, x: &Matrix, _: Routed) -> Result<Matrix> {
        let mut sum = Matrix::zeros(x.rows(), self.size(role).0);
        for Shard { held, first, rows, columns } in &self.shards[&role] {
            let own =
                Matrix::of_rows(columns.len(), x.values.chunks(x.columns).map(|row| &row[columns.clone()]));
            let own = held.input.into_iter().fold(own, |own, rounding| rounding.apply(own));
            let part = product(&own, rows.len(), |row, out| (held.read)(first + row, out))?;
            sum = sum.change_rows(|token, sums| {
                sums[rows.clone()].iter_mut().zip(part.row(token)).for_each(|(sum, value)| *sum += value);
            });
        }
        // The runtime keeps what a matrix takes and gives in its float type.
        let limit = if self.dtype == Dtype::F16 { 65_504.0 } else { f32::INFINITY };
        Ok(sum.change_rows(|token, sums| {
            if sums.iter().chain(x.row(token)).fold(false, |found, value| found | (value.abs() > limit)) {
                sums.fill(f32::INFINITY);
            }
        }))
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        self.caches.get(&(layer, part)).into_iter().fold(values, |values, rounding| rounding.apply(values))
    }
}

struct Repeated<'a> {
    checkpoint: &'a dyn Weights,
    model: &'a Description,
}

impl Weights for Repeated<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(if role == Role::Head { self.checkpoint.description().head() } else { role })
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let original = self.checkpoint.description();
        let (size, times) = (original.head_size, self.model.kv_heads / original.kv_heads);
        let source = |row: usize| row / size / times * size + row % size;
        match role {
            Role::Head => self.checkpoint.read(original.head(), first_row, out),
            Role::Weight { part: Part::Key | Part::Value, .. } if times > 1 => {
                let mut rows = (first_row..).zip(out.chunks_mut(original.hidden));
                rows.try_for_each(|(row, out)| self.checkpoint.read(role, source(row), out))
            }
            Role::Bias { part: Part::Key | Part::Value, .. } => {
                let all = self.checkpoint.read_all(role)?;
                out.iter_mut().enumerate().for_each(|(row, out)| *out = all[source(row)]);
                Ok(())
            }
            _ => self.checkpoint.read(role, first_row, out),
        }
    }
}
