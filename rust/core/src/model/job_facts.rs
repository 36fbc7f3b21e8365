//! What files say of a job as a whole, and of processes whose rank they do not give.

use serde::{Deserialize, Serialize};

use super::{Ending, Frame, Rank};

#[derive(Clone, Debug, Default)]
pub struct JobFacts {
    pub unranked: Vec<Unranked>,
    pub naming: RankNaming,
    /// A launcher says that the job ended well.
    pub succeeded: bool,
    /// Lines were left out, so a rank's silence means nothing.
    pub omits_lines: bool,
    /// The line that speaks of a failure just before the launcher does, or the log ends.
    pub last_words: Option<String>,
    /// The last exception before the job is seen to end, if it does not train after it.
    pub last_traceback: Option<Ending>,
    /// What ranks raised once the job was over for another reason.
    pub late_errors: Vec<(Rank, Ending)>,
    /// The same log goes on with a start that shows no failure.
    pub is_started_again: bool,
    /// The same log ends with this other error, long after those that ended a process.
    pub much_later_error: Option<Ending>,
    pub network_errors: Vec<NetworkError>,
    pub cancelled: Option<Cancellation>,
    pub lost_hosts: Vec<String>,
    /// The `tracediff run` on each of those, if it was recorded.
    pub lost_launches: Vec<String>,
    /// The logs that these facts are from.
    pub files: Vec<String>,
}

/// Processes that ended alike.
#[derive(Clone, Debug)]
pub struct Unranked {
    pub ending: Ending,
    pub stack: Vec<Frame>,
    pub count: usize,
    /// Of the first of them. It is empty if unknown.
    pub host: String,
    pub pid: Option<u32>,
}

/// What the numbers of the ranks are, the surest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RankNaming {
    #[default]
    Global,
    /// They count from 0 on one node, which may not be the first.
    Local,
    /// They only number the processes, in the order of their pids.
    #[serde(rename = "pid")]
    ByPid,
}

/// An error of the network itself. Empty text is unknown.
#[derive(Clone, Debug)]
pub struct NetworkError {
    pub host: String,
    pub peer_address: String,
    pub peer_host: String,
    pub text: String,
    pub kind: NetworkErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NetworkErrorKind {
    /// A connection could not be made.
    SetUp,
    Transfer,
    /// An adapter reported an event, which need not have broken anything.
    Link,
}

/// Why a job was ended from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cancellation {
    TimeLimit,
    Preempted,
    NodeFailure,
    ByScheduler,
    /// Its launcher got this signal.
    Signal(i32),
}

impl JobFacts {
    pub fn shows_a_failure(&self) -> bool {
        !self.unranked.is_empty() || self.cancelled.is_some() || !self.lost_hosts.is_empty()
    }
}
