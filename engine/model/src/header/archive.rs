//! Lists the entries of the uncompressed zip files that `torch.save` and `numpy.savez` write.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use super::ByteSource;

const MAX_ENTRIES: usize = 1 << 18;

pub struct Archive<'a> {
    zip: ZipArchive<ZipReader<'a>>,
    pub entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub size: u64,
    /// The offset of the entry's local header, which comes before its contents.
    pub offset: u64,
    wayfinder: ZipArchiveEntryWayfinder,
}

/// Lets the zip library read from a [`ByteSource`].
struct ZipReader<'a>(&'a dyn ByteSource);

impl ReaderAt for ZipReader<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.0.size().saturating_sub(offset).min(out.len() as u64) as usize;
        if count > 0 {
            self.0.fill(offset, &mut out[..count])?;
        }
        Ok(count)
    }
}

fn damaged(cause: rawzip::Error) -> String {
    format!("the archive is cut off or damaged ({cause})")
}

impl<'a> Archive<'a> {
    pub fn open(bytes: &'a dyn ByteSource) -> Result<Self, String> {
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let located = ZipLocator::new().locate_in_reader(ZipReader(bytes), &mut buffer, bytes.size());
        let zip = located.map_err(|(_, cause)| damaged(cause))?;
        let mut entries = BTreeMap::new();
        let mut directory = zip.entries(&mut buffer);
        while let Some(entry) = directory.next_entry().map_err(damaged)? {
            let name = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
            let size = entry.compressed_size_hint();
            let offset = entry.local_header_offset();
            if entry.compression_method() != CompressionMethod::STORE {
                return Err(format!("`{name:.100}` is compressed; save the file without compression"));
            }
            if offset.saturating_add(size) > bytes.size() {
                return Err(format!("`{name:.100}` lies beyond the end of the file"));
            }
            if entries.len() == MAX_ENTRIES {
                return Err(format!("the archive has more than the limit of {MAX_ENTRIES} entries"));
            }
            entries.insert(name, Entry { size, offset, wayfinder: entry.wayfinder() });
        }
        Ok(Self { zip, entries })
    }

    /// Where an entry's contents lie in the file. This takes a read of its local header.
    pub fn data_range(&self, entry: Entry) -> Result<Range<u64>, String> {
        let (start, end) = self.zip.get_entry(entry.wayfinder).map_err(damaged)?.compressed_data_range();
        Ok(start..end)
    }
}
