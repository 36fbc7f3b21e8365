//! Where a rank last stood, and how it ended.

use serde::{Deserialize, Serialize};

use super::{DeviceError, Frame, device_error, is_communication_error, is_timeout};

/// Where a rank stood after its last progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub stack: Vec<Frame>,
    /// It was in a call that waits for other ranks.
    pub waiting: bool,
    /// It was held in native code by work that its GPU had not finished.
    pub waits_for_device: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited {
        failed: bool,
    },
    Raised {
        name: String,
        message: String,
        stack: Vec<Frame>,
    },
    /// It was told to stop: Ctrl-C, a scheduler, or a launcher clearing up.
    Signalled {
        signal: i32,
    },
    /// It aborted or hit a segmentation fault.
    Crashed {
        reason: String,
    },
    /// Its backend's watchdog gave up on a call.
    TimedOut,
    /// Another process saw it die without a word.
    Killed {
        signal: Option<i32>,
        /// The kernel or the scheduler says that memory ran out.
        out_of_memory: bool,
    },
}

impl Ending {
    /// Whether it failed only because a peer did.
    pub fn is_secondary(&self) -> bool {
        match self {
            Ending::Raised { name, message, .. } => is_communication_error(name, message),
            other => *other == Ending::TimedOut,
        }
    }

    pub fn is_own_failure(&self) -> bool {
        !self.is_secondary()
            && !matches!(
                self,
                Ending::Signalled { .. } | Ending::Exited { failed: false }
            )
    }

    pub fn is_timeout(&self) -> bool {
        *self == Ending::TimedOut || is_timeout(self.message())
    }

    pub fn is_abort(&self) -> bool {
        matches!(self, Ending::Crashed { reason } if reason == "Aborted")
    }

    /// Empty unless it raised an exception.
    pub fn message(&self) -> &str {
        if let Ending::Raised { message, .. } = self {
            message
        } else {
            ""
        }
    }

    pub fn device_error(&self) -> Option<DeviceError> {
        device_error(self.message()).map(|(error, _)| error)
    }
}
