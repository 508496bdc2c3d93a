//! The size of a matrix.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    /// The number of values.
    pub fn count(self) -> usize {
        self.rows * self.columns
    }
}
