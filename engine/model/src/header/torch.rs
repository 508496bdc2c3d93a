//! What `torch.save` writes for a dictionary of tensors: a zip archive, or before PyTorch 1.6 a row of pickles.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::archive::Archive;
use super::cursor::Cursor;
use super::pickle::{Id, Pickle, Value};
use super::{Bytes, Table};
use crate::tensor::Stored;

const MAX_NAME_BYTES: usize = 512;
const MAX_DIMENSIONS: usize = 8;

/// A tensor as a part of a storage, whose place in the file is not known yet.
struct View<'a> {
    /// Its offset counts from the storage's start.
    stored: Stored,
    storage: &'a str,
    storage_bytes: u64,
}

type Views<'a> = BTreeMap<String, View<'a>>;

pub fn read(bytes: &dyn Bytes) -> Result<Table, String> {
    match Cursor::new(bytes, 0, 2).take(2) {
        Ok(b"PK") => zipped(bytes, views),
        Ok([0x80, _]) => legacy(bytes),
        _ => Err("this is not a file of `torch.save`".into()),
    }
}

/// Megatron keeps its tensors in dictionaries beside its settings. Their keys come before the names.
pub fn read_megatron(bytes: &dyn Bytes) -> Result<Table, String> {
    zipped(bytes, |pickle, root| {
        let models = entries(pickle, root)?.into_iter().filter(|(key, _)| key.starts_with("model"));
        let mut all = Views::new();
        for (key, model) in models {
            all.extend(
                tensors(pickle, model)?.into_iter().map(|(name, view)| (format!("{key}.{name}"), view)),
            );
        }
        Ok(all)
    })
}

fn zipped(bytes: &dyn Bytes, views: fn(&Pickle, Id) -> Result<Views<'_>, String>) -> Result<Table, String> {
    let archive = Archive::open(bytes)?;
    let table =
        archive.entries.iter().find_map(|(name, entry)| Some((name.strip_suffix("data.pkl")?, *entry)));
    let (folder, table) = table.ok_or("the archive has no data.pkl")?;
    if archive
        .entries
        .get(&format!("{folder}byteorder"))
        .is_some_and(|order| order.size != "little".len() as u64)
    {
        return Err("its numbers are big-endian".into());
    }
    let (start, end) = archive.range(table)?;
    let (pickle, root) = Pickle::read(&mut Cursor::new(bytes, start, end))?;
    place(views(&pickle, root)?, |key| {
        let entry = archive.entries.get(&format!("{folder}data/{key}")).ok_or("a storage is missing")?;
        Ok((if bytes.is_local() { archive.range(*entry)?.0 } else { entry.offset }, entry.size))
    })
}

/// A mark, a version, facts on the machine, the tensors, and the order of the storages that follow.
fn legacy(bytes: &dyn Bytes) -> Result<Table, String> {
    let mut cursor = Cursor::new(bytes, 0, bytes.size());
    (0..3).try_for_each(|_| Pickle::read(&mut cursor).map(drop))?;
    let ((pickle, root), (order, keys)) = (Pickle::read(&mut cursor)?, Pickle::read(&mut cursor)?);
    let views = views(&pickle, root)?;
    let sizes: BTreeMap<&str, u64> = views.values().map(|view| (view.storage, view.storage_bytes)).collect();
    let (mut end, mut storages) = (cursor.position(), BTreeMap::new());
    for key in order.items(keys).unwrap_or_default() {
        let (key, size) =
            order.text(*key).and_then(|key| sizes.get_key_value(key)).ok_or("a storage is unknown")?;
        // Each starts with its length.
        storages.insert(*key, (end.saturating_add(8), *size));
        end = end.saturating_add(8).saturating_add(*size);
    }
    if end != bytes.size() {
        return Err(format!("the file has {} bytes, but its header describes {end}", bytes.size()));
    }
    place(views, |key| storages.get(key).copied().ok_or("a storage is missing".into()))
}

/// `find` gives a storage's offset and size.
fn place(views: Views, find: impl Fn(&str) -> Result<(u64, u64), String>) -> Result<Table, String> {
    let tensors = views.into_iter().map(|(name, View { mut stored, storage, .. })| {
        let (offset, size) = find(storage).map_err(|cause| format!("`{name}`: {cause}"))?;
        if stored.bytes().and_then(|bytes| bytes.checked_add(stored.offset)).is_none_or(|end| end > size) {
            return Err(format!("`{name}` is {:?}, which is more than its {size} bytes hold", stored.shape));
        }
        stored.offset += offset;
        Ok((name, stored))
    });
    tensors.collect()
}

fn views(pickle: &Pickle, root: Id) -> Result<Views<'_>, String> {
    let mut globals = (0..pickle.values.len()).filter_map(|id| pickle.global(id));
    let is_known = |name: &str| {
        name == "collections.OrderedDict"
            || name.starts_with("torch._utils._rebuild_")
            || dtype(name).is_some()
    };
    if let Some(name) = globals.find(|name| !is_known(name)) {
        return Err(format!("its pickle asks for `{name}`, and no code from a checkpoint is run"));
    }
    tensors(pickle, root)
}

fn entries(pickle: &Pickle, dictionary: Id) -> Result<Vec<(&str, Id)>, String> {
    let Value::Dict(items) = &pickle.values[dictionary] else {
        return Err("it holds no dictionary of tensors".into());
    };
    let entries = items.as_chunks().0.iter().map(|[name, value]| {
        Ok((
            pickle.text(*name).filter(|name| name.len() <= MAX_NAME_BYTES).ok_or("a key is not a name")?,
            *value,
        ))
    });
    entries.collect()
}

fn tensors(pickle: &Pickle, dictionary: Id) -> Result<Views<'_>, String> {
    let views = entries(pickle, dictionary)?.into_iter().map(|(name, tensor)| {
        Ok((name.into(), view(pickle, tensor).ok_or_else(|| format!("`{name}` is not a plain tensor"))?))
    });
    views.collect()
}

fn view(pickle: &Pickle, tensor: Id) -> Option<View<'_>> {
    let call = |id: Id| match pickle.values[id] {
        Value::Call(function, arguments) => pickle.global(function).zip(pickle.items(arguments)),
        _ => None,
    };
    let (function, arguments) = match call(tensor)? {
        ("torch._utils._rebuild_parameter", [tensor, ..]) => call(*tensor)?,
        other => other,
    };
    let [storage, first, shape, strides, ..] = *arguments else { return None };
    let Value::Persistent(storage) = pickle.values[storage] else { return None };
    let [_, kind, key, _, length, ..] = *pickle.items(storage)? else { return None };
    let kind = dtype(pickle.global(kind)?)?;
    let own = match function {
        "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor" => kind,
        "torch._utils._rebuild_tensor_v3" => dtype(pickle.global(*arguments.get(6)?)?)?,
        _ => return None,
    };
    let sizes = |id| -> Option<Vec<usize>> {
        pickle
            .items(id)
            .filter(|all| all.len() <= MAX_DIMENSIONS)?
            .iter()
            .map(|id| pickle.size(*id))
            .collect()
    };
    let bytes = |count, dtype: Dtype| (pickle.size(count)? as u64).checked_mul(dtype.bitsize() as u64 / 8);
    let (mut stored, strides) = (Stored::new(own, sizes(shape)?, bytes(first, own)?), sizes(strides)?);
    stored.bytes().filter(|_| strides.len() == stored.shape.len())?;
    let is_dense = |mut axes: &mut dyn Iterator<Item = (&usize, &usize)>| {
        (&mut axes)
            .try_fold(1usize, |step, (size, stride)| {
                step.checked_mul(*size).filter(|_| *size <= 1 || *stride == step)
            })
            .is_some()
    };
    if !is_dense(&mut stored.shape.iter().zip(&strides).rev()) {
        stored.transposed = true;
        (strides.len() == 2 && is_dense(&mut stored.shape.iter().zip(&strides))).then_some(())?;
    }
    Some(View {
        stored,
        storage: pickle.text(key).filter(|key| key.len() <= MAX_NAME_BYTES)?,
        storage_bytes: bytes(length, kind)?,
    })
}

fn dtype(global: &str) -> Option<Dtype> {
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
