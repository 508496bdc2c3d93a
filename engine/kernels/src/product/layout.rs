//! How a matrix is rearranged into panels.
//!
//! A panel is two vectors' worth of rows. Their blocks are interleaved field by field, so that one load gives the same
//! piece of a block for each row, one row in a lane. A product then never adds across lanes. The bytes themselves stay
//! as the GGUF has them, so the rearrangement can be undone.

use std::marker::PhantomData;

use crate::isa::Isa;

/// A part of a block whose items have one size: 4 bytes for codes, 2 for floats and 1 for small scales.
#[derive(Clone, Copy)]
pub struct Field {
    pub items: usize,
    pub item_bytes: usize,
}

pub const fn words(items: usize) -> Field {
    Field { items, item_bytes: 4 }
}

pub const fn halves(items: usize) -> Field {
    Field { items, item_bytes: 2 }
}

pub const fn bytes(items: usize) -> Field {
    Field { items, item_bytes: 1 }
}

pub const fn block_bytes(fields: &[Field]) -> usize {
    match fields {
        [] => 0,
        [first, rest @ ..] => first.items * first.item_bytes + block_bytes(rest),
    }
}

pub const fn panel_rows<I: Isa>() -> usize {
    2 * I::LANES
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub fields: &'static [Field],
    pub panel_rows: usize,
    /// The bytes of one row in the GGUF.
    pub row_bytes: usize,
}

impl Layout {
    pub fn panel_bytes(&self) -> usize {
        self.panel_rows * self.row_bytes
    }

    /// The size of a matrix, whose last panel is filled up with zeros.
    pub fn matrix_bytes(&self, rows: usize) -> usize {
        rows.div_ceil(self.panel_rows) * self.panel_bytes()
    }

    /// Fills a panel with as many rows as `rows` has.
    pub fn pack_panel(&self, rows: &[u8], panel: &mut [u8]) {
        assert!(panel.len() == self.panel_bytes() && rows.len() <= panel.len());
        if rows.len() < panel.len() {
            panel.fill(0);
        }
        let count = rows.len() / self.row_bytes;
        self.for_each_item(|offset, size| {
            // SAFETY: The item lies within each of the rows, and so its copies lie within the panel.
            unsafe {
                let from = rows.as_ptr().add(offset);
                let to = panel.as_mut_ptr().add(offset * self.panel_rows);
                match size {
                    4 => gather::<4>(from, self.row_bytes, to, count),
                    2 => gather::<2>(from, self.row_bytes, to, count),
                    _ => gather::<1>(from, self.row_bytes, to, count),
                }
            }
        });
    }

    /// Gives a row of a packed matrix the form that it has in the GGUF.
    pub fn unpack_row(&self, matrix: &[u8], row: usize, bytes: &mut [u8]) {
        let panel = &matrix[row / self.panel_rows * self.panel_bytes()..];
        self.for_each_item(|offset, size| {
            let start = offset * self.panel_rows + row % self.panel_rows * size;
            bytes[offset..offset + size].copy_from_slice(&panel[start..start + size]);
        });
    }

    /// Calls `visit` with the offset and the size of each item in a row.
    fn for_each_item(&self, mut visit: impl FnMut(usize, usize)) {
        let mut offset = 0;
        while offset < self.row_bytes {
            for field in self.fields {
                for _ in 0..field.items {
                    visit(offset, field.item_bytes);
                    offset += field.item_bytes;
                }
            }
        }
    }
}

unsafe fn gather<const SIZE: usize>(from: *const u8, stride: usize, to: *mut u8, count: usize) {
    for index in 0..count {
        to.add(index * SIZE).copy_from_nonoverlapping(from.add(index * stride), SIZE);
    }
}

/// One block of each row in one half of a panel. Offsets are those within a block of the GGUF.
pub struct Lanes<I> {
    block: *const u8,
    first_row: usize,
    isa: PhantomData<I>,
}

impl<I: Isa> Lanes<I> {
    #[inline(always)]
    pub fn new(block: *const u8, half: usize) -> Self {
        Self { block, first_row: half * I::LANES, isa: PhantomData }
    }

    #[inline(always)]
    pub unsafe fn address(&self, offset: usize, item_bytes: usize) -> *const u8 {
        self.block.add(offset * panel_rows::<I>() + self.first_row * item_bytes)
    }

    #[inline(always)]
    pub unsafe fn word(&self, offset: usize) -> I::Int {
        I::load_int(self.address(offset, 4))
    }

    /// Takes `count` bits, from the bit `first` up, out of each of the four bytes of a word.
    #[inline(always)]
    pub unsafe fn bits_of_word(&self, offset: usize, first: usize, count: usize) -> I::Int {
        I::and(I::shift_right(self.word(offset), first), I::splat_int(((1 << count) - 1) * 0x0101_0101))
    }

    #[inline(always)]
    pub unsafe fn bits_of_byte(&self, offset: usize, first: usize, count: usize) -> I::Int {
        I::and(I::shift_right(I::load_u8(self.address(offset, 1)), first), I::splat_int((1 << count) - 1))
    }

    #[inline(always)]
    pub unsafe fn signed_byte(&self, offset: usize) -> I::Int {
        I::load_i8(self.address(offset, 1))
    }

    #[inline(always)]
    pub unsafe fn f16(&self, offset: usize) -> I::Float {
        I::load_f16(self.address(offset, 2))
    }
}
