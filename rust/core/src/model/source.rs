//! The kinds of file that a trace can come from, and what each can show.

use serde::{Deserialize, Serialize};

/// Best evidence first. Code that judges a job asks for what a source [`Shows`], and never for the
/// source itself.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Source {
    #[default]
    Journal,
    FlightRecorder,
    Profiler,
    /// What `tracediff attach` saw.
    Snapshot,
    Log,
    /// Stacks that the interpreter wrote as it crashed, or while it could not run Python.
    Stacks,
}

/// What a source can show of a rank.
#[derive(Clone, Copy, Debug, Default)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "each is a capability of its own"
)]
pub struct Shows {
    /// The process from start to end: every group, exact counts of calls, numbers for sends and
    /// receives on which both ends agree, and how it ended.
    pub whole_life: bool,
    /// The latest calls as the backend held them, with the backend's own counters.
    pub backend_queue: bool,
    /// Calls that went well, and not only those that failed.
    pub successful_calls: bool,
    /// Its end is where the rank ended, and not a time that the rank chose.
    pub final_state: bool,
    /// A rank appears in it only once something has gone wrong there.
    pub only_failures: bool,
}

impl Source {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn shows(self) -> Shows {
        Shows {
            whole_life: self == Source::Journal,
            backend_queue: self == Source::FlightRecorder,
            successful_calls: matches!(
                self,
                Source::Journal | Source::FlightRecorder | Source::Profiler
            ),
            final_state: self != Source::Profiler,
            only_failures: matches!(self, Source::Log | Source::Stacks),
        }
    }
}
