//! What the findings for a process without a rank have in common.

use crate::diagnose::{Draft, causes};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{Ending, Op, Unranked, waits_for_ranks};
use crate::wording::phrases::location;
use crate::wording::{Remedy, sides};

impl Unranked {
    /// `what` completes "a process".
    pub fn draft(&self, job: &AlignedJob, what: &str, remedy: &'static Remedy) -> Draft {
        let subject = match (self.count, self.pid) {
            (1, Some(pid)) => format!("process {pid}"),
            (1, None) => "a process".into(),
            (count, _) => format!("at least {count} processes"),
        };
        let host = if self.count == 1 && !self.host.is_empty() {
            format!(" on {}", self.host)
        } else {
            String::new()
        };
        let (they, their) = if self.count == 1 {
            ("it", "its rank")
        } else {
            ("they", "their ranks")
        };
        let call = waits_for_ranks(&self.stack).filter(|&op| op != Op::Other);
        let call = call.map_or(String::new(), |op| format!("in {}, ", op.name()));
        let place = self.stack.iter().find(|frame| frame.user);
        let place = place.map_or(String::new(), |frame| format!(", at {}", location(frame)));
        let failed = job
            .trace_ids()
            .filter(|&trace| job.outcome(trace) == Outcome::Failed);
        let failed: Vec<_> = failed.collect();
        let others = job
            .facts
            .unranked
            .iter()
            .filter(|other| !std::ptr::eq(*other, self));
        let others = others
            .take(2)
            .map(|other| format!("another {}", sides::how_it_ended(&other.ending)));
        let ending = sides::how_it_ended(&self.ending);
        let summary = match (&self.ending, self.count) {
            // One process can print a traceback twice, so they may be more than the processes.
            (Ending::Raised { name, .. }, count @ 2..) => {
                format!("{name} was raised {count} times, and the log does not say on which ranks")
            }
            _ => format!("{subject}{host} {what}, and the log does not give {their}"),
        };
        Draft {
            suspects: job.ranks(&failed),
            sides: sides::by_ending(job, &failed),
            causes: causes::of_stack(&self.stack),
            details: Some(format!("{call}{they} {ending}{place}"))
                .filter(|_| ending != what || !place.is_empty())
                .into_iter()
                .chain(others)
                .collect(),
            ..Draft::error(summary, remedy)
        }
    }
}
