//! The uncompressed zip files that `torch.save` and `numpy.savez` write.

use std::collections::BTreeMap;
use std::io;

use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use super::Bytes;

const MAX_ENTRIES: usize = 1 << 18;

pub struct Archive<'a> {
    zip: ZipArchive<Reader<'a>>,
    pub entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub size: u64,
    /// Of the entry's own header, which comes before its contents.
    pub offset: u64,
    way: ZipArchiveEntryWayfinder,
}

struct Reader<'a>(&'a dyn Bytes);

impl ReaderAt for Reader<'_> {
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
    pub fn open(bytes: &'a dyn Bytes) -> Result<Self, String> {
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let located = ZipLocator::new().locate_in_reader(Reader(bytes), &mut buffer, bytes.size());
        let zip = located.map_err(|(_, cause)| damaged(cause))?;
        let (mut entries, mut listed) = (BTreeMap::new(), zip.entries(&mut buffer));
        while let Some(entry) = listed.next_entry().map_err(damaged)? {
            let name = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
            let (size, offset) = (entry.compressed_size_hint(), entry.local_header_offset());
            if entry.compression_method() != CompressionMethod::STORE {
                return Err(format!("`{name:.100}` is compressed; save the file without compression"));
            } else if offset.saturating_add(size) > bytes.size() {
                return Err(format!("`{name:.100}` lies beyond the end of the file"));
            } else if entries.len() == MAX_ENTRIES {
                return Err(format!("the archive has more than the limit of {MAX_ENTRIES} entries"));
            }
            entries.insert(name, Entry { size, offset, way: entry.wayfinder() });
        }
        Ok(Self { zip, entries })
    }

    /// Where an entry's contents start and end.
    pub fn range(&self, entry: Entry) -> Result<(u64, u64), String> {
        Ok(self.zip.get_entry(entry.way).map_err(damaged)?.compressed_data_range())
    }
}
