//! What the check `context` does alike with and without a reference.

use crate::check::Check;

pub const SHORTEN_HINT: &str = "lower `target.sequence_length`";

/// Returns the lengths that the texts must span, in rising order. The last is the served length. With LongRoPE, the
/// longest that still gets the short factors comes before it.
pub fn lengths_to_test(
    served_length: usize,
    short_rope_positions: Option<usize>,
    soft_prompt: usize,
) -> Vec<usize> {
    match short_rope_positions.map(|positions| positions.saturating_sub(soft_prompt)) {
        Some(short_length) if (2..served_length).contains(&short_length) => vec![short_length, served_length],
        _ => vec![served_length],
    }
}

/// Picks the one of several runs that goes into the report.
pub fn first_failure_or_first(mut checks: Vec<Check>) -> Check {
    let index = checks.iter().position(Check::has_failed).unwrap_or(0);
    checks.swap_remove(index)
}

/// Adds the run that tests a recurrent state over `tokens` in a row to the run with gaps.
pub fn with_state_check(mut with_gaps: Check, in_a_row: Check, tokens: usize) -> Check {
    if with_gaps.has_failed() {
        return with_gaps;
    }
    if in_a_row.has_failed() {
        let hint =
            "the recurrent layers go wrong as a text grows: take another engine of this model, or report it";
        return Check { hint: Some(hint.into()), ..in_a_row };
    }
    with_gaps.detail += &format!("; its recurrent state holds too, over {tokens} tokens in a row");
    with_gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_rope_is_tested_on_both_sides_of_its_switch() {
        assert_eq!(lengths_to_test(4096, None, 0), [4096]);
        assert_eq!(lengths_to_test(4096, Some(1024), 8), [1016, 4096]);
        assert_eq!(lengths_to_test(1024, Some(1024), 0), [1024]);
    }
}
