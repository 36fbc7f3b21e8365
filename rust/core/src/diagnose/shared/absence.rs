//! What the findings for a call that some ranks never made have in common.

use crate::diagnose::symptoms::absence::{Absence, Idle};
use crate::diagnose::symptoms::leftover::Unanswered;
use crate::diagnose::symptoms::unseen::WaitsForUnseen;
use crate::diagnose::{Blame, Draft, causes};
use crate::evidence::AlignedJob;
use crate::model::{Op, TraceId};
use crate::wording::phrases::{agreeing, in_step, others, ranks};
use crate::wording::{Remedy, calls, sides};

const FINISHED: &str = "finished without issuing it";
const NO_RECORD: &str = "left no record of it";

impl Absence<'_> {
    /// The op that the others wait in.
    pub fn op(&self, job: &AlignedJob) -> &'static str {
        job.call(self.wait.first()).op().name()
    }

    /// `the barrier that the others wait for`
    pub fn awaited_call(&self, job: &AlignedJob) -> String {
        let waiters = &self.wait.waiters;
        format!(
            "the {} that {} {} for",
            self.op(job),
            others(job, waiters),
            agreeing(waiters, "waits", "wait")
        )
    }

    /// It has the call that waits, and those who wait in it as its first side.
    pub fn draft(
        &self,
        job: &AlignedJob,
        summary: &str,
        blame: &Blame,
        remedy: &'static Remedy,
    ) -> Draft {
        let summary = format!("{summary}{}", in_step(job.step(self.wait.first())));
        Draft {
            sides: vec![sides::in_call(job, &self.wait.waiters)],
            ..Draft::error(summary, remedy)
                .blaming(job, blame)
                .at(job, self.wait.first())
        }
    }

    /// For absent ranks that had finished.
    pub fn draft_finished(
        &self,
        job: &AlignedJob,
        summary: &str,
        blame: &Blame,
        remedy: &'static Remedy,
    ) -> Draft {
        let mut draft = self.draft(job, summary, blame, remedy);
        draft.sides.push(sides::side(job, &self.absent, FINISHED));
        draft
    }
}

impl Idle<'_> {
    pub fn draft(&self, job: &AlignedJob, summary: &str, remedy: &'static Remedy) -> Draft {
        let Absence { absent, wait } = &self.absence;
        let mut draft = self.absence.draft(job, summary, &self.blame, remedy);
        if self.blame.is_tie && self.points_to_absent {
            draft.suspects = job.ranks(absent);
        }
        let (here, elsewhere): (Vec<TraceId>, Vec<TraceId>) =
            absent.iter().partition(|&&trace| wait.awaits(trace));
        draft.sides.push(sides::side(
            job,
            &here,
            "never issued it, and had nothing else in flight",
        ));
        if !elsewhere.is_empty() {
            draft.sides.push(sides::side(
                job,
                &elsewhere,
                "missed a call of another group in the same way",
            ));
        }
        let held_up = job.ranks(wait.awaited().filter(|trace| !absent.contains(trace)));
        draft.sides.push(sides::without_location(
            held_up,
            "had not reached it, being held up elsewhere",
        ));
        draft
            .sides
            .push(sides::without_location(wait.unseen.clone(), NO_RECORD));
        draft.sides.retain(|side| !side.ranks.is_empty());
        draft
    }
}

impl Unanswered {
    pub fn draft(&self, job: &AlignedJob, remedy: &'static Remedy) -> Draft {
        let (first, op) = (self.issued[0], job.call(self.issued[0]).op().name());
        let summary = format!(
            "{} issued {op}, and {} never did",
            ranks(job, &self.issued),
            ranks(job, &self.absent)
        );
        let sides = vec![
            sides::side(job, &self.issued, calls::text(job, first)),
            sides::side(job, &self.absent, FINISHED),
        ];
        Draft {
            sides,
            ..Draft::error(summary, remedy)
                .blaming(job, &self.blame)
                .at(job, first)
        }
    }
}

impl WaitsForUnseen<'_> {
    /// Adds the call that waits, and the unseen ranks as suspects.
    pub fn complete(&self, job: &AlignedJob, draft: Draft) -> Draft {
        // A log's counters can show that a rank is in a call without saying which.
        let (unknown, known): (Vec<_>, Vec<_>) = self
            .wait
            .waiters
            .iter()
            .partition(|&&call| job.call(call).op() == Op::Other);
        let waiting: Vec<_> = [known, unknown]
            .iter()
            .filter(|side| !side.is_empty())
            .map(|side| sides::in_call(job, side))
            .collect();
        Draft {
            suspects: self.unseen.clone(),
            collective: calls::collective(job, self.wait.first()),
            causes: causes::on_stack(job, &self.wait.waiters),
            sides: waiting
                .into_iter()
                .chain([sides::without_location(self.unseen.clone(), NO_RECORD)])
                .collect(),
            ..draft
        }
    }
}
