//! Why no report could be made.

use std::path::PathBuf;

/// A problem with one file of many is no error: it becomes a gap in the report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that the user gave cannot be opened.
    #[error("cannot read {0}: {1}; looked there for {LOOKED_FOR}")]
    Unreadable(PathBuf, #[source] std::io::Error),
    /// These paths hold no trace, for these reasons.
    #[error("no traces in {0}: looked for {LOOKED_FOR}{1}")]
    NoTraces(String, String),
    /// Neither the content of these files nor their names give their ranks.
    #[error(
        "cannot tell the rank of {0}: pass --rank-pattern with a regular expression whose first \
         group is the rank, such as '_(\\d+)$'"
    )]
    AmbiguousRanks(String),
    /// The user's pattern for ranks is not usable.
    #[error("--rank-pattern needs a regular expression with one group: {0}")]
    RankPattern(String),
    /// The run that was asked for, and those that there are.
    #[error("no run called {0:?}; there is {1}")]
    NoSuchRun(String, String),
    /// What was given for an attempt.
    #[error("an attempt is a number from 0, or `last`, and not {0:?}")]
    BadAttempt(String),
    /// The number of the run's last attempt.
    #[error("there is no such attempt; they count from 0, and the last is {0}")]
    NoSuchAttempt(usize),
    /// The run with this id is to be compared with another, and is empty.
    #[error("run {0} holds no rank to compare")]
    NothingToCompare(String),
    /// The run with this id is to be compared with another, and lacks all or part of this rank.
    #[error("cannot compare run {0}: the file of its rank {1} is missing or cut short")]
    IncompleteRun(String, u32),
    /// Two runs that are to be compared have these world sizes.
    #[error("cannot compare a run of {0} ranks with one of {1}")]
    OtherWorldSize(u32, u32),
    /// Only one of two runs that are to be compared has a world size.
    #[error("cannot compare these runs: the files of one do not say how many ranks it has")]
    UnknownWorldSize,
    /// What a worker sent back is not in this version's encoding.
    #[error("a worker's answer could not be read; do all workers have this version of tracediff?")]
    Wire,
    /// The operating system refused.
    #[error("cannot start threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    /// The caller asked to stop.
    #[error("interrupted")]
    Cancelled,
}

const LOOKED_FOR: &str =
    "tracediff journals and snapshots, torch profiler traces, Flight Recorder dumps and logs";
