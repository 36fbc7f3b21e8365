//! Follows the lines that are no known message, to tell a job that goes on from one that is dying.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::prefixes::pattern;

/// Output that was passed over counts as this many lines.
const LINES_PASSED_OVER: usize = 1000;
/// A process prints no more than this between its reason and its end.
const LINES_AFTER_LAST_WORDS: usize = 12;
const LONGEST_LAST_WORDS: usize = 400;

pattern!(
    PROGRESS,
    r"(?i)(?:\b|_)(?:step|epoch|iter|iteration|loss|batch)s?[\W_]{0,4}[0-9]|[0-9] ?(?:it/s|s/it|tok(?:ens)?/s)"
);
pattern!(
    FAILURE,
    r"(?i)error\b|exception\b|\bfault\b|\bfail(?:ed|ure|s)?\b|fatal|abort|assert|can(?:'|no)t |not found|no such |no module|no space|denied|invalid|killed|out of memory|\bcorrupt|double free|core dumped|unable to|undefined symbol"
);
pattern!(REASON, r"(?i)error: \S");
pattern!(
    WARNING,
    r"(?i)warn|deprecat|\bINFO\b|\b[WI][0-9]{3,4} |error[\W_]{0,3}[0-9]|_error|error_|^Root Cause|^Failures:| FAILED$"
);

/// How many lines of each kind there have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// They tell of steps or losses.
    pub progress: usize,
    /// They speak of a failure.
    pub failures: usize,
    /// The rest, but for indented ones, which go on with the line before.
    pub others: usize,
}

impl Counts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            progress: self.progress.saturating_sub(earlier.progress),
            failures: self.failures.saturating_sub(earlier.failures),
            others: self.others.saturating_sub(earlier.others),
        }
    }
}

#[derive(Default)]
pub struct Output {
    pub counts: Counts,
    last_words: Option<(String, Counts)>,
}

impl Output {
    pub fn add(&mut self, text: &str) {
        if text.trim().is_empty() || text.starts_with("  ") || text.starts_with('\t') {
        } else if FAILURE.is_match(text) {
            self.counts.failures += 1;
            // A launcher's banner speaks of failure too, but gives no reason.
            let is_weaker = self
                .recent_words()
                .is_some_and(|known| REASON.is_match(known))
                && !REASON.is_match(text);
            if !WARNING.is_match(text) && !is_weaker {
                self.note_last_words(text);
            }
        } else if PROGRESS.is_match(text) {
            self.counts.progress += 1;
        } else {
            self.counts.others += 1;
        }
    }

    pub fn note_last_words(&mut self, text: &str) {
        self.last_words = Some((
            text.trim().chars().take(LONGEST_LAST_WORDS).collect(),
            self.counts,
        ));
    }

    pub fn pass_over(&mut self) {
        self.counts.others += LINES_PASSED_OVER;
    }

    /// The latest line that speaks of a failure, unless the job has gone on since.
    pub fn take_last_words(&mut self) -> Option<String> {
        let text = self.recent_words().map(String::from);
        self.last_words = None;
        text
    }

    fn recent_words(&self) -> Option<&str> {
        let (text, then) = self.last_words.as_ref()?;
        let since = self.counts.since(*then);
        (since.progress <= 1 && since.others <= LINES_AFTER_LAST_WORDS).then_some(text)
    }
}
