//! A file is empty, cut short, damaged or over a limit.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Gap;
use crate::wording::phrases::plural;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "damaged-input",
    title: "A file is empty, cut short, damaged or over a limit",
    meaning: "What could be read of it was used; what it lacks is held against no one.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if the file was cut in copying, copy it again",
    example: "",
};

const MOST_FILES_LISTED: usize = 256;

pub struct DamagedInput<'a>(&'a [Gap]);

pub fn check(job: &AlignedJob) -> Option<DamagedInput<'_>> {
    (!job.gaps.is_empty()).then_some(DamagedInput(&job.gaps))
}

impl Describe for DamagedInput<'_> {
    fn describe(self, _: &AlignedJob) -> Draft {
        match self.0 {
            [gap] => Draft::warning(gap.to_string(), &FIX),
            gaps => Draft {
                details: gaps
                    .iter()
                    .take(MOST_FILES_LISTED)
                    .map(Gap::to_string)
                    .collect(),
                ..Draft::warning(
                    format!("{} could not be read whole", plural(gaps.len(), "file")),
                    &FIX,
                )
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn an_empty_file_among_the_journals_is_named() {
        let found = Scenario::new(&["barrier finished"; 2])
            .file("2.tdj", "")
            .suspects(&PAGE, &[]);
        assert!(found.finding.summary.ends_with("2.tdj is empty"));
    }
}
