//! A signal that told a process to stop. What follows it is clearing up, and no evidence, unless
//! the process goes on.

use crate::thresholds::{CLEARING_UP_SECONDS, SURVIVED_SHARE_OF_STALL};

/// Times are microseconds, as in the journal.
#[derive(Clone, Copy)]
pub struct Stop {
    pub at: u64,
    pub signal: i32,
    /// How many events had been recorded, and when the last progress was.
    pub events: usize,
    pub progress: u64,
    /// It became an exception that nothing caught.
    pub is_fatal: bool,
}

impl Stop {
    /// Whether a process that is still there at this time has survived it.
    pub fn is_outlived(&self, at: u64, stall_after: f64) -> bool {
        !self.is_fatal
            && at.saturating_sub(self.at) as f64 / 1e6 >= SURVIVED_SHARE_OF_STALL * stall_after
    }

    /// Whether a process that makes progress at this time has survived it.
    pub fn is_shrugged_off(&self, at: u64) -> bool {
        at.saturating_sub(self.at) > CLEARING_UP_SECONDS * 1_000_000
    }
}
