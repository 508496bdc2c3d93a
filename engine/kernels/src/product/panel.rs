//! The product of one panel with some tokens, which is the unit of work of a thread.

use super::layout::panel_rows;
use crate::isa::Isa;

/// The bytes by which the weights are asked for ahead of their use.
pub const PREFETCH_DISTANCE: usize = 4096;
/// From this many tokens on, it pays to decode a panel once for all of them.
const MIN_TOKENS_TO_EXPAND: usize = 24;

/// One input of a matrix, and the place of its result.
#[derive(Clone, Copy)]
pub struct Token {
    /// The activations, in the form that the type's kernel takes.
    pub input: *const u8,
    pub output: *mut f32,
}

#[derive(Clone, Copy)]
pub struct PanelProduct<'a> {
    pub weights: *const u8,
    pub columns: usize,
    pub first_row: usize,
    /// The last panel of a matrix may have fewer rows than the others.
    pub row_count: usize,
    pub tokens: &'a [Token],
    /// There is room here for the decoded panel.
    pub scratch: *mut u8,
}

/// The results of a panel's two halves for each token.
pub type Totals<I, const TOKENS: usize> = [[<I as Isa>::Float; 2]; TOKENS];

/// The inner loop for one kind of weights. It keeps the results for a few tokens in registers.
pub trait Tile {
    /// The kind that [`Self::expand`] writes. Both give exactly the same results.
    type Expanded: Tile;

    /// `STREAMS` says that the weights come from memory, and not from a cache.
    unsafe fn multiply<I: Isa, const TOKENS: usize, const STREAMS: bool>(
        weights: *const u8,
        columns: usize,
        inputs: [*const u8; TOKENS],
    ) -> Totals<I, TOKENS>;

    unsafe fn expand<I: Isa>(weights: *const u8, columns: usize, expanded: *mut u8);
}

pub unsafe fn multiply_panel<I: Isa, T: Tile>(product: &PanelProduct) {
    let mut tokens = product.tokens;
    if tokens.len() >= MIN_TOKENS_TO_EXPAND {
        T::expand::<I>(product.weights, product.columns, product.scratch);
        let product = &PanelProduct { weights: product.scratch, ..*product };
        tokens = if I::HAS_MANY_REGISTERS {
            whole_tiles::<I, T::Expanded, 6>(product)
        } else {
            whole_tiles::<I, T::Expanded, 4>(product)
        };
    }
    while !tokens.is_empty() {
        tokens = match tokens.len() {
            1 => one_tile::<I, T, 1, true>(product, tokens),
            2 => one_tile::<I, T, 2, true>(product, tokens),
            5.. if I::HAS_MANY_REGISTERS => one_tile::<I, T, 8, true>(product, tokens),
            _ => one_tile::<I, T, 4, true>(product, tokens),
        };
    }
}

/// Returns the tokens that do not fill a tile.
unsafe fn whole_tiles<'a, I: Isa, T: Tile, const TOKENS: usize>(product: &PanelProduct<'a>) -> &'a [Token] {
    let mut tokens = product.tokens;
    while tokens.len() >= TOKENS {
        tokens = one_tile::<I, T, TOKENS, false>(product, tokens);
    }
    tokens
}

/// Computes the first tokens, and returns the others. If there are too few, the last is computed several times.
unsafe fn one_tile<'a, I: Isa, T: Tile, const TOKENS: usize, const STREAMS: bool>(
    product: &PanelProduct,
    tokens: &'a [Token],
) -> &'a [Token] {
    let (tile, rest) = tokens.split_at(TOKENS.min(tokens.len()));
    let tile: [Token; TOKENS] = std::array::from_fn(|index| tile[index.min(tile.len() - 1)]);
    let inputs = tile.map(|token| token.input);
    I::compiled(
        #[inline(always)]
        || {
            let totals = T::multiply::<I, TOKENS, STREAMS>(product.weights, product.columns, inputs);
            for token in 0..TOKENS {
                let output = tile[token].output.add(product.first_row);
                if product.row_count == panel_rows::<I>() {
                    I::store(output, totals[token][0]);
                    I::store(output.add(I::LANES), totals[token][1]);
                } else {
                    let halves = totals[token];
                    output.copy_from_nonoverlapping(halves.as_ptr().cast(), product.row_count);
                }
            }
        },
    );
    rest
}
