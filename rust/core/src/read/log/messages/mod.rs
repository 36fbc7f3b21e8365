//! The table of all the messages that are recognised. A new one is a row, with a sample.

mod table;
mod values;

use std::sync::{LazyLock, OnceLock};

use aho_corasick::AhoCorasick;
use regex::Regex;

use super::fact::{Exit, What, Who};
use super::ncclras;
use super::threads::Thread;
use crate::model::{Frame, Op, Rank, sorted};
pub use table::ROWS;
use values::Found;

pub struct Row {
    /// Only lines that hold this are matched against the pattern.
    keyword: &'static str,
    /// A space stands for any white space or none, since wrapping loses and adds some.
    pattern: &'static str,
    #[cfg_attr(
        not(test),
        expect(dead_code, reason = "it is there to be read, and tested")
    )]
    pub sample: &'static str,
    read: fn(&Found) -> Option<Message>,
}

#[derive(Debug)]
pub enum Message {
    /// About the process that printed it.
    Own(What),
    /// About other processes, or the whole job.
    About(Vec<Who>, What),
    /// About members of a group, of which the speaker has the rank `own`.
    OfMembers {
        own: Option<u32>,
        members: Vec<(u32, What)>,
    },
    /// The rest are parts of something that spans lines.
    Python(Python),
    /// The traceback or the stacks that follow are of these processes.
    Subject(Vec<Who>),
    Summary(Summary),
    /// The last error's message gives the group rank of the process that raised it.
    RaisedOn(u32),
    /// The global rank of the first process that the speaker starts.
    FirstRank(Rank),
    Thread(Thread),
    StackFrame(Frame),
    FatalSignal(String),
    CallStackBegins,
    CallFrame(Frame),
    /// C++ is about to say what it threw.
    Terminated(String),
    Thrown(String),
    /// The lines of a desync report that follow are about this collective.
    StartedCollective(u32),
    StartedBy(Vec<u32>, Op),
    Ncclras(ncclras::Part),
}

#[derive(Debug)]
pub enum Python {
    Begins,
    /// What follows was raised while the last exception was being handled.
    Chained,
    /// What follows does not end the process.
    Ignored,
    Frame(Frame),
    Exception {
        name: String,
        message: String,
    },
}

/// An entry of torchrun's summary.
#[derive(Debug)]
pub enum Summary {
    Host(String),
    Rank(Rank, u32),
    Exit(Exit, u32),
    HasTraceback,
}

/// Each once. There are at most 128, a bit for each.
pub static KEYWORDS: LazyLock<Vec<&str>> =
    LazyLock::new(|| sorted(ROWS.iter().map(|row| row.keyword)));

static ROW_SEARCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(ROWS.iter().map(|row| row.keyword)).expect("the keywords are few")
});
/// Each is compiled when its keyword is first seen.
static PATTERNS: [OnceLock<Regex>; ROWS.len()] = [const { OnceLock::new() }; ROWS.len()];

/// The messages in a line, from left to right.
pub fn find(text: &str) -> Vec<Message> {
    const MOST_OF_A_ROW: usize = 64;
    let rows = ROW_SEARCHER.find_overlapping_iter(text);
    let mut messages = Vec::new();
    for index in sorted(rows.map(|found| found.pattern().as_usize())) {
        let row = &ROWS[index];
        let compile =
            || Regex::new(&row.pattern.replace(' ', r"[\t\x20]*")).expect("the pattern is valid");
        let pattern = PATTERNS[index].get_or_init(compile);
        for found in pattern.captures_iter(text).take(MOST_OF_A_ROW) {
            let start = found.get_match().start();
            messages.extend((row.read)(&Found(found)).map(|message| (start, message)));
        }
    }
    messages.sort_by_key(|&(start, _)| start);
    messages.into_iter().map(|(_, message)| message).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_reads_its_sample() {
        assert!(KEYWORDS.len() <= u128::BITS as usize);
        for row in ROWS {
            let pattern = Regex::new(&row.pattern.replace(' ', r"[\t\x20]*")).unwrap();
            let found = pattern.captures(row.sample);
            assert!(row.sample.contains(row.keyword), "{}", row.sample);
            assert!(
                found.and_then(|found| (row.read)(&Found(found))).is_some(),
                "{}",
                row.sample
            );
        }
    }
}
