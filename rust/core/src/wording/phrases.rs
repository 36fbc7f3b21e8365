//! Counts, lists, ranks and places.

use std::fmt::Display;

use crate::evidence::process_count::Asked;
use crate::model::{Frame, InTrace, Job, Rank};

const MOST_RANGES: usize = 8;

/// `3 files`
pub fn plural<N: Copy + Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    let ending = if count == N::from(1) { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

/// The word that agrees with a list of ranks.
pub fn agreeing<'a, T>(ranks: &[T], one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

/// `a, b and c`, or `a, b, c and 9 more`.
pub fn listed(items: &[impl AsRef<str>], shown: usize) -> String {
    let mut parts: Vec<String> = items
        .iter()
        .take(shown)
        .map(|item| item.as_ref().to_owned())
        .collect();
    if items.len() > shown {
        parts.push(format!("{} more", items.len() - shown));
    }
    match parts.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => parts.concat(),
    }
}

/// Sorted ranks as `0-1,3`.
pub fn ranges(ranks: &[Rank]) -> String {
    let runs: Vec<&[Rank]> = ranks.chunk_by(|a, b| a + 1 == *b).collect();
    let text = |run: &&[Rank]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let head = runs
        .iter()
        .take(MOST_RANGES)
        .map(text)
        .collect::<Vec<_>>()
        .join(",");
    if runs.len() > MOST_RANGES {
        format!("{head},... ({} in all)", ranks.len())
    } else {
        head
    }
}

/// `rank 2` or `ranks 0-1,3`.
pub fn named(ranks: &[Rank]) -> String {
    format!("{} {}", agreeing(ranks, "rank", "ranks"), ranges(ranks))
}

/// The same, for traces or calls.
pub fn ranks(job: &Job, of: impl IntoIterator<Item = impl InTrace>) -> String {
    named(&job.ranks(of))
}

/// `the others`, or `rank 0` if there is only one.
pub fn others(job: &Job, rest: &[impl InTrace]) -> String {
    if rest.len() == 1 {
        ranks(job, rest)
    } else {
        "the others".into()
    }
}

/// ` in step 3`, or nothing.
pub fn in_step(step: Option<u32>) -> String {
    step.map_or(String::new(), |step| format!(" in step {step}"))
}

/// `train.py:31`
pub fn location(frame: &Frame) -> String {
    format!("{}:{}", frame.file, frame.line)
}

/// The setting that asked for a number of ranks.
pub fn setting(asked: Asked) -> String {
    match asked {
        Asked::OfLauncher(setting) => setting.text.clone(),
        Asked::ByExpectRanks(count) => format!("--expect-ranks {count}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_print_as_ranges() {
        assert_eq!(named(&[2]), "rank 2");
        assert_eq!(named(&[0, 1, 3]), "ranks 0-1,3");
        assert_eq!(
            ranges(&(0..20).map(|i| i * 2).collect::<Vec<_>>()),
            "0,2,4,6,8,10,12,14,... (20 in all)"
        );
    }
}
