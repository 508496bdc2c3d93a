//! Reads what `torch.save` writes for a dictionary of tensors: a zip archive, or before PyTorch 1.6 a sequence of
//! pickles.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::ByteSource;
use super::archive::Archive;
use super::cursor::Cursor;
use super::pickle::{Pickle, PickleValue, ValueId};
use crate::tensor::{StoredTensor, TensorTable};

const MAX_NAME_BYTES: usize = 512;
const MAX_DIMENSIONS: usize = 8;
const MISSING_STORAGE: &str = "a storage is missing";

/// A tensor as a view into one of PyTorch's storages, whose position in the file is not known yet.
struct View<'a> {
    /// Its offset counts from the start of the storage.
    stored: StoredTensor,
    storage_key: &'a str,
    storage_bytes: u64,
}

type Views<'a> = BTreeMap<String, View<'a>>;

/// Where a storage lies in the file.
#[derive(Clone, Copy)]
struct StorageLocation {
    offset: u64,
    size: u64,
}

pub fn read(source: &dyn ByteSource) -> Result<TensorTable, String> {
    match Cursor::new(source, 0..2).take(2) {
        Ok(b"PK") => read_zip(source, state_dict_views),
        Ok([0x80, _]) => read_legacy(source),
        _ => Err("this is not a file of `torch.save`".into()),
    }
}

pub fn read_megatron(source: &dyn ByteSource) -> Result<TensorTable, String> {
    read_zip(source, megatron_views)
}

/// Reads the zip format. `find_views` picks the tensors out of the archive's pickle.
fn read_zip(
    source: &dyn ByteSource,
    find_views: fn(&Pickle) -> Result<Views<'_>, String>,
) -> Result<TensorTable, String> {
    let archive = Archive::open(source)?;
    let (folder, pickle_entry) = archive
        .entries
        .iter()
        .find_map(|(name, entry)| Some((name.strip_suffix("data.pkl")?, *entry)))
        .ok_or("the archive has no data.pkl")?;
    // The entry holds `little` or `big`, so its size tells which without another read.
    if let Some(byte_order) = archive.entries.get(&format!("{folder}byteorder"))
        && byte_order.size != "little".len() as u64
    {
        return Err("its numbers are big-endian".into());
    }
    let pickle = Pickle::read(&mut Cursor::new(source, archive.data_range(pickle_entry)?))?;
    resolve_views(find_views(&pickle)?, |key| {
        let entry = archive.entries.get(&format!("{folder}data/{key}")).ok_or(MISSING_STORAGE)?;
        // No tensor is read from a remote file, so there an offset only has to tell storages apart.
        let offset = if source.is_local() { archive.data_range(*entry)?.start } else { entry.offset };
        Ok(StorageLocation { offset, size: entry.size })
    })
}

/// Reads the format before PyTorch 1.6: five pickles, and then the storages.
fn read_legacy(source: &dyn ByteSource) -> Result<TensorTable, String> {
    let mut cursor = Cursor::new(source, 0..source.size());
    // The first three hold a magic number, a version, and facts about the machine.
    for _ in 0..3 {
        Pickle::read(&mut cursor)?;
    }
    let state_dict = Pickle::read(&mut cursor)?;
    let storage_order = Pickle::read(&mut cursor)?;

    let views = state_dict_views(&state_dict)?;
    let sizes: BTreeMap<&str, u64> =
        views.values().map(|view| (view.storage_key, view.storage_bytes)).collect();
    let mut storages = BTreeMap::new();
    let mut end = cursor.position();
    for key_id in storage_order.as_sequence(storage_order.root).unwrap_or_default() {
        let key = storage_order.as_text(*key_id);
        let (key, size) = key.and_then(|key| sizes.get_key_value(key)).ok_or("a storage is unknown")?;
        // Each storage starts with its length, in eight bytes.
        let offset = end.saturating_add(8);
        storages.insert(*key, StorageLocation { offset, size: *size });
        end = offset.saturating_add(*size);
    }
    if end != source.size() {
        return Err(format!("the file has {} bytes, but its header describes {end}", source.size()));
    }
    resolve_views(views, |key| storages.get(key).copied().ok_or(MISSING_STORAGE.into()))
}

/// Gives each view its offset in the file, and checks that it lies within its storage.
fn resolve_views(
    views: Views,
    locate_storage: impl Fn(&str) -> Result<StorageLocation, String>,
) -> Result<TensorTable, String> {
    let mut tensors = TensorTable::new();
    for (name, View { mut stored, storage_key, .. }) in views {
        let StorageLocation { offset, size } =
            locate_storage(storage_key).map_err(|cause| format!("`{name}`: {cause}"))?;
        let end = stored.byte_size().and_then(|bytes| bytes.checked_add(stored.offset));
        if end.is_none_or(|end| end > size) {
            return Err(format!("`{name}` is {:?}, which is more than its {size} bytes hold", stored.shape));
        }
        stored.offset += offset;
        tensors.insert(name, stored);
    }
    Ok(tensors)
}

/// The tensors of a pickle that holds one dictionary of tensors, and names no other code.
fn state_dict_views(pickle: &Pickle) -> Result<Views<'_>, String> {
    for name in (0..pickle.values.len()).filter_map(|id| pickle.as_global(id)) {
        let is_known = name == "collections.OrderedDict"
            || name.starts_with("torch._utils._rebuild_")
            || parse_dtype(name).is_some();
        if !is_known {
            return Err(format!("its pickle asks for `{name}`, and no code from a checkpoint is run"));
        }
    }
    views_in_dict(pickle, pickle.root)
}

/// Megatron keeps its tensors in dictionaries beside its settings. Each name gets its dictionary's key as a prefix.
fn megatron_views(pickle: &Pickle) -> Result<Views<'_>, String> {
    let mut views = Views::new();
    for (key, value) in dict_entries(pickle, pickle.root)? {
        if key.starts_with("model") {
            for (name, view) in views_in_dict(pickle, value)? {
                views.insert(format!("{key}.{name}"), view);
            }
        }
    }
    Ok(views)
}

fn dict_entries(pickle: &Pickle, dict: ValueId) -> Result<Vec<(&str, ValueId)>, String> {
    let PickleValue::Dict(items) = &pickle.values[dict] else {
        return Err("it holds no dictionary of tensors".into());
    };
    let mut entries = Vec::new();
    for [key, value] in items.as_chunks().0 {
        entries.push((as_name(pickle, *key).ok_or("a key is not a name")?, *value));
    }
    Ok(entries)
}

fn views_in_dict(pickle: &Pickle, dict: ValueId) -> Result<Views<'_>, String> {
    let mut views = Views::new();
    for (name, tensor) in dict_entries(pickle, dict)? {
        let view = parse_view(pickle, tensor).ok_or_else(|| format!("`{name}` is not a plain tensor"))?;
        views.insert(name.into(), view);
    }
    Ok(views)
}

/// Reads the call that would rebuild a tensor. Returns `None` for anything but a contiguous tensor or a transposed matrix.
fn parse_view(pickle: &Pickle, tensor: ValueId) -> Option<View<'_>> {
    let (function, arguments) = match pickle.as_call(tensor)? {
        ("torch._utils._rebuild_parameter", [tensor, ..]) => pickle.as_call(*tensor)?,
        call => call,
    };
    let [storage, first_value, shape, strides, ..] = *arguments else { return None };
    let PickleValue::Persistent(storage) = pickle.values[storage] else { return None };
    let [_, storage_class, storage_key, _device, storage_length, ..] = *pickle.as_sequence(storage)? else {
        return None;
    };
    let storage_dtype = parse_dtype(pickle.as_global(storage_class)?)?;
    let dtype = match function {
        "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor" => storage_dtype,
        "torch._utils._rebuild_tensor_v3" => parse_dtype(pickle.as_global(*arguments.get(6)?)?)?,
        _ => return None,
    };
    let offset = byte_size(pickle.as_usize(first_value)?, dtype)?;
    let mut stored = StoredTensor::new(dtype, as_sizes(pickle, shape)?, offset);
    let strides = as_sizes(pickle, strides)?;
    if stored.byte_size().is_none() || strides.len() != stored.shape.len() {
        return None;
    }
    let axes = stored.shape.iter().zip(&strides);
    if !is_contiguous(axes.clone().rev()) {
        if strides.len() != 2 || !is_contiguous(axes) {
            return None;
        }
        stored.transposed = true;
    }
    let storage_bytes = byte_size(pickle.as_usize(storage_length)?, storage_dtype)?;
    Some(View { stored, storage_key: as_name(pickle, storage_key)?, storage_bytes })
}

/// Whether the values lie without gaps. `axes` gives each size with its stride, the fastest axis first.
fn is_contiguous<'a>(axes: impl Iterator<Item = (&'a usize, &'a usize)>) -> bool {
    let mut expected_stride = 1usize;
    for (&size, &stride) in axes {
        if size > 1 && stride != expected_stride {
            return false;
        }
        let Some(next_stride) = expected_stride.checked_mul(size) else { return false };
        expected_stride = next_stride;
    }
    true
}

fn as_name(pickle: &Pickle, id: ValueId) -> Option<&str> {
    pickle.as_text(id).filter(|name| name.len() <= MAX_NAME_BYTES)
}

/// Reads a shape or a list of strides.
fn as_sizes(pickle: &Pickle, id: ValueId) -> Option<Vec<usize>> {
    let items = pickle.as_sequence(id)?;
    if items.len() > MAX_DIMENSIONS {
        return None;
    }
    items.iter().map(|item| pickle.as_usize(*item)).collect()
}

fn byte_size(count: usize, dtype: Dtype) -> Option<u64> {
    (count as u64).checked_mul(dtype.bitsize() as u64 / 8)
}

fn parse_dtype(global: &str) -> Option<Dtype> {
    Some(match global.strip_prefix("torch.")? {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "DoubleStorage" => Dtype::F64,
        "LongStorage" => Dtype::I64,
        "IntStorage" => Dtype::I32,
        "CharStorage" => Dtype::I8,
        "ByteStorage" | "storage.UntypedStorage" => Dtype::U8,
        "BoolStorage" => Dtype::BOOL,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        _ => return None,
    })
}
