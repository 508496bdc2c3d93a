//! The keys and values that later layers read from earlier ones, and their gradients.

use enginery_model::Description;

use crate::matrix::{Matrix, add_into};

/// Where [`crate::Stream::shared`] has the keys of this layer, if a later layer reads them. Its values come next.
pub fn index_of_keys(model: &Description, layer: usize) -> Option<usize> {
    let mut sources: Vec<usize> =
        model.layers.iter().filter_map(|layer| layer.attention()?.kv_source).collect();
    sources.sort_unstable();
    sources.dedup();
    sources.binary_search(&layer).ok().map(|position| 2 * position)
}

/// What the backward pass of a block has of the shared keys and values.
pub struct SharedKv<'a> {
    /// Those that enter the block.
    pub values: &'a [Matrix],
    /// The sums of the gradients that later layers have given them.
    pub gradients: &'a mut Vec<Matrix>,
}

impl SharedKv<'_> {
    /// Adds the gradients that a layer gives to the keys at `index`, and to their values.
    pub fn add_gradients(self, index: usize, gradients: [Matrix; 2]) {
        for matrix in self.values.iter().skip(self.gradients.len()) {
            self.gradients.push(Matrix::zeros(matrix.rows(), matrix.columns));
        }
        for (sum, gradient) in self.gradients[index..].iter_mut().zip(gradients) {
            add_into(&mut sum.values, &gradient.values);
        }
    }

    /// Takes out what later layers have given to the keys and values that this block has made, and adds it to its `own`.
    pub fn total_gradients(self, mut own: [Matrix; 2]) -> [Matrix; 2] {
        let earlier_count = self.values.len().min(self.gradients.len());
        for (sum, gradient) in own.iter_mut().zip(self.gradients.drain(earlier_count..)) {
            add_into(&mut sum.values, &gradient.values);
        }
        own
    }
}
