//! A run communicates differently from its baseline.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::changes::{self, Change};
use crate::report::Side;
use crate::wording::changes::{Entry, entries};
use crate::wording::phrases::plural;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "communication-changed",
    title: "A run communicates differently from its baseline",
    meaning: "Made by `tracediff check --baseline`; `tracediff diff` lists the same changes.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if the change is meant, record a new baseline",
    example: "",
};

pub struct CommunicationChanged<'a> {
    baseline: &'a AlignedJob,
    changes: Vec<Change>,
}

pub fn check<'a>(job: &AlignedJob, baseline: &'a AlignedJob) -> Option<CommunicationChanged<'a>> {
    let changes = changes::between(baseline, job);
    (!changes.is_empty()).then_some(CommunicationChanged { baseline, changes })
}

impl Describe for CommunicationChanged<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let entries = entries(self.baseline, job, &self.changes);
        let summary = format!(
            "the communication differs from the baseline's in {}",
            plural(entries.len(), "place")
        );
        let new_lines = entries
            .iter()
            .filter(|entry| entry.after.is_some())
            .filter_map(|entry| entry.place.clone());
        Draft {
            causes: new_lines
                .map(|line| Link::new(line, LinkKind::Call))
                .collect(),
            sides: entries.into_iter().map(side).collect(),
            ..Draft::error(summary, &FIX)
        }
    }
}

fn side(
    Entry {
        ranks,
        change,
        phase,
        text,
        place,
        ..
    }: Entry,
) -> Side {
    Side {
        ranks,
        text: format!("{change} ({phase}): {text}"),
        location: place.map(|line| format!("{}:{}", line.file, line.line)),
        through: Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::{Found, Scenario};

    #[test]
    fn only_what_a_step_communicates_counts() {
        let run =
            |step: &str, steps| Scenario::new(&vec![step.repeat(steps) + "finished"; 2]).analysis();
        let baseline = run("all_reduce step ", 4);
        assert_eq!(
            run("1>2 all_reduce step ", 6)
                .report_against(&baseline)
                .unwrap()
                .findings,
            []
        );
        let report = run("all_reduce 1>5 barrier step ", 4)
            .report_against(&baseline)
            .unwrap();
        Found::of(&report, &PAGE)
            .at_line(5)
            .rated(Severity::Error, Status::Faulty);
    }
}
