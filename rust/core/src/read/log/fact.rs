//! What a log says, before it is known which rank it says it of.

use serde::{Deserialize, Serialize};

use crate::model::{
    Cancellation, DEFAULT_GROUP, Ending, Frame, NetworkErrorKind, Rank, Signature, Witness,
};

/// The ways in which a line can name a process. Empty text is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Who {
    pub rank: Option<Rank>,
    pub local_rank: Option<u32>,
    /// Slurm's number, which is a rank only if `srun` itself started the ranks.
    pub task: Option<u32>,
    /// Its rank in a group that the line does not name.
    pub group_rank: Option<u32>,
    pub pid: Option<u32>,
    pub host: String,
    /// Stands for a prefix that names it in some other way.
    pub label: u32,
}

impl Who {
    pub fn rank(rank: Rank) -> Self {
        Self {
            rank: Some(rank),
            ..Self::default()
        }
    }

    pub fn pid(pid: u32) -> Self {
        Self {
            pid: Some(pid),
            ..Self::default()
        }
    }

    pub fn local(local_rank: u32) -> Self {
        Self {
            local_rank: Some(local_rank),
            ..Self::default()
        }
    }

    pub fn with_pid(self, pid: u32) -> Self {
        Self {
            pid: Some(pid).filter(|&pid| pid != 0),
            ..self
        }
    }

    pub fn on(self, host: &str) -> Self {
        Self {
            host: host.into(),
            ..self
        }
    }

    /// Its rank, if a group that goes unnamed is the world.
    pub fn likely_rank(&self) -> Option<Rank> {
        self.rank.or(self.group_rank)
    }
}

/// A group as a line names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupTag {
    pub name: String,
    pub description: String,
    pub local_id: Option<u32>,
}

impl GroupTag {
    pub fn default_group() -> Self {
        Self {
            name: DEFAULT_GROUP.into(),
            description: "default_pg".into(),
            local_id: Some(0),
        }
    }

    pub fn is_default(&self) -> bool {
        self.name == DEFAULT_GROUP
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fact {
    pub who: Who,
    pub group: Option<GroupTag>,
    /// Seconds into the year, since most lines give no year.
    pub time: Option<i64>,
    /// Its place among the files of its attempt.
    pub file: usize,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum What {
    /// It only ties together the names of a process.
    Exists,
    WorldSize(u32),
    InCommunicator {
        rank: u32,
        size: u32,
    },
    /// Of the host.
    Address(String),

    Raised(Traceback),
    /// C++ threw an exception that nothing caught.
    Aborted(Ending),
    Crashed {
        reason: String,
        stack: Vec<Frame>,
    },
    /// A tool printed its stack.
    Stood(Vec<Frame>),
    TimedOut,
    /// A peer says that it was this rank that told all to dump.
    SignalledDump,

    /// It is in a call that did not finish.
    InCall(Box<Call>),
    CallStack(Vec<Frame>),
    Counters {
        enqueued: u32,
        completed: Option<u32>,
        /// They are of the group on which its call timed out.
        of_timeout: bool,
    },
    Missed(Witness),

    /// A launcher's word on how it ended.
    Exited(Exit),
    ToldToStop,
    /// The ranks are the children of a launcher on each node, and not the scheduler's tasks.
    LauncherRan,
    Succeeded,
    Restarted,
    Cancelled(Cancellation),
    HostLost,
    NetworkError {
        peer: String,
        text: String,
        kind: NetworkErrorKind,
    },
    LinesOmitted,
    /// As `JobFacts::last_words`.
    LastWords(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub seq: Option<u32>,
    pub signature: Signature,
    /// The debug wrapper compared it with its peers' calls, so they are at one position whatever
    /// their numbers.
    pub was_compared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    OutOfMemory,
    /// It is gone, and no one says how.
    Vanished,
}

impl Exit {
    /// As Python's `subprocess` gives it.
    pub fn from_return_code(code: i32) -> Self {
        if code < 0 {
            Self::Signal(code.saturating_neg())
        } else {
            Self::Status(code)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traceback {
    pub name: String,
    pub message: String,
    pub stack: Vec<Frame>,
    pub reach: Reach,
    /// The job's own output that follows it.
    pub lines_after: super::output::Counts,
    /// The job told of steps or losses before it.
    pub follows_training: bool,
}

/// How far up an exception is seen to have gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reach {
    /// It was logged as a warning.
    Handled,
    /// Its traceback begins in a function, which is where a caught one begins.
    Function,
    /// Its traceback begins where the program does, or the beginning is cut off.
    Top,
    /// torch's own hook or a launcher printed it, so it ended the process.
    Uncaught,
}

impl What {
    /// Whether it shows that something went wrong, by itself.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Raised(traceback) => traceback.reach == Reach::Uncaught,
            Self::Exited(exit) => *exit != Exit::Status(0),
            Self::Aborted(_) | Self::Crashed { .. } | Self::TimedOut | Self::SignalledDump => true,
            _ => false,
        }
    }
}

pub fn job_succeeded(facts: &[Fact]) -> bool {
    facts.iter().any(|fact| fact.what == What::Succeeded)
        && !facts.iter().any(|fact| fact.what.is_failure())
}
