//! Helps to word messages.

/// Writes a number with its noun, as in "1 layer" and "2 layers". The noun's plural must end in a plain "s".
pub fn counted(count: usize, noun: &str) -> String {
    if count == 1 { format!("1 {noun}") } else { format!("{count} {noun}s") }
}
