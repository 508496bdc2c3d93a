//! Reads rows of a tensor that the file stores column by column.
//!
//! Reading one row would touch the whole tensor, so the whole tensor is transposed at once. The most recent ones stay
//! in memory for the tasks that read their other rows.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use super::stored::{StoredTensor, rows_and_columns};
use crate::{Error, Result, Shape};

/// The cache always has space for this many tensors: all parts of the two modules that threads may share at one time.
const MIN_CACHED_TENSORS: usize = 12;
/// More tensors stay while they have no more than this many values together, since each thread may be reading a
/// different tensor.
const MAX_CACHED_VALUES: usize = 1 << 22;
/// The values in a memory page, which even the smallest tensor takes.
const PAGE_VALUES: usize = 1 << 10;
/// How many columns are read from the file at once.
const COLUMNS_PER_READ: usize = 32;

#[derive(Clone, Copy, PartialEq)]
struct CacheKey {
    shard_id: u64,
    offset: u64,
    rows: usize,
    columns: usize,
}

/// Holds a tensor once the first thread has transposed it. Each tensor has its own memory mapping, which goes back to
/// the system when it is dropped. The allocator would keep freed tensors, and more of them with each layer.
type CacheSlot = Arc<Mutex<Option<Arc<MmapMut>>>>;

/// The oldest entry comes first.
static CACHE: Mutex<VecDeque<(CacheKey, CacheSlot)>> = Mutex::new(VecDeque::new());

/// Fills `out` in row-major order, starting at the value with the index `first`.
pub fn read(stored: &StoredTensor, first: usize, out: &mut [f32]) -> Result<()> {
    let mapping = cached_transpose(stored)?;
    let values: &[f32] = bytemuck::cast_slice(&mapping[..]);
    out.copy_from_slice(&values[first..][..out.len()]);
    Ok(())
}

fn cached_transpose(stored: &StoredTensor) -> Result<Arc<MmapMut>> {
    let Shape { rows, columns } = rows_and_columns(&stored.shape);
    let slot = cache_slot(CacheKey { shard_id: stored.shard()?.id, offset: stored.offset, rows, columns });
    let mut slot = slot.lock().unwrap();
    match &*slot {
        Some(mapping) => Ok(mapping.clone()),
        None => Ok(slot.insert(Arc::new(transpose(stored)?)).clone()),
    }
}

/// Finds the slot of this key. If there is none, evicts old entries and adds an empty slot.
fn cache_slot(key: CacheKey) -> CacheSlot {
    let mut cache = CACHE.lock().unwrap();
    if let Some((_, slot)) = cache.iter().rev().find(|(cached_key, _)| *cached_key == key) {
        return slot.clone();
    }
    while cache.len() >= MIN_CACHED_TENSORS && cached_values(&cache) > MAX_CACHED_VALUES {
        cache.pop_front();
    }
    let slot = CacheSlot::default();
    cache.push_back((key, slot.clone()));
    slot
}

fn cached_values(cache: &VecDeque<(CacheKey, CacheSlot)>) -> usize {
    cache.iter().map(|(key, _)| PAGE_VALUES.max(key.rows * key.columns)).sum()
}

/// Reads the whole tensor into memory, in row-major order.
fn transpose(stored: &StoredTensor) -> Result<MmapMut> {
    let Shape { rows, columns } = rows_and_columns(&stored.shape);
    let bytes = rows * columns * size_of::<f32>();
    let mut mapping = MmapMut::map_anon(bytes).map_err(Error::io(&stored.shard()?.path))?;
    let row_major = bytemuck::cast_slice_mut::<u8, f32>(&mut mapping);
    let mut band = Vec::new();
    for first_column in (0..columns).step_by(COLUMNS_PER_READ) {
        band.resize(COLUMNS_PER_READ.min(columns - first_column) * rows, 0.0);
        stored.decode(first_column * rows, &mut band)?;
        for (row, out_row) in row_major.chunks_mut(columns).enumerate() {
            let row_in_band = band[row..].iter().step_by(rows);
            for (out, value) in out_row[first_column..].iter_mut().zip(row_in_band) {
                *out = *value;
            }
        }
    }
    Ok(mapping)
}
