//! What the findings for mismatched calls have in common.

use crate::diagnose::Draft;
use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::mismatch::{Disagreement, MismatchedCalls};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Effect, Link, LinkKind};
use crate::model::{CallRef, Difference, Op, total_elements};
use crate::report::Side;
use crate::wording::phrases::{in_step, others};
use crate::wording::{Remedy, calls, libraries, sides};

const MOST_PAIRS: usize = 4;

impl Disagreement<'_> {
    /// The op that most ranks called.
    pub fn op(&self, job: &AlignedJob) -> &'static str {
        job.call(self.calls.reference()).op().name()
    }

    /// `what` completes "the ranks disagreed on".
    pub fn draft(self, job: &AlignedJob, what: &str, remedy: &'static Remedy) -> Draft {
        let (blame, reference) = (&self.calls.blame, self.calls.reference());
        let with = if blame.is_tie {
            String::new()
        } else {
            format!(" with {}", others(job, &blame.rest))
        };
        let summary = format!(
            "{} disagreed{with} on {what}{}",
            subject(job, blame),
            in_step(job.step(reference))
        );
        let follows_chain = !is_about_arguments(job, reference, &self.causes);
        let draft = Draft {
            sides: all_sides(job, self.calls),
            causes: self.causes,
            ..Draft::error(summary, remedy)
                .blaming(job, blame)
                .at(job, reference)
        };
        if follows_chain {
            draft.with_help_from_chain(job)
        } else {
            draft
        }
    }
}

/// A rule's help is to change an argument. That is of no use if the arguments are a library's own,
/// or only follow from a branch or from a call that was left out.
fn is_about_arguments(job: &AlignedJob, reference: CallRef, links: &[Link]) -> bool {
    let met_by_chance = matches!(
        links.first().and_then(|link| link.effect),
        Some(Effect::Skipped(_) | Effect::Added(_))
    );
    let follows_a_branch = links
        .iter()
        .any(|link| link.kind == LinkKind::Branch && link.carrier.is_some());
    job.call(reference).site().is_by_wrapper()
        || !(libraries::made_the_call(job, reference) || met_by_chance || follows_a_branch)
}

pub fn all_sides(job: &AlignedJob, mismatch: &MismatchedCalls) -> Vec<Side> {
    let mut all: Vec<Side> = match mismatch.aligned.difference {
        Difference::Splits => mismatch
            .aligned
            .sides
            .chunks(2)
            .take(MOST_PAIRS)
            .filter_map(|pair| split(job, pair[0][0], pair[1][0]))
            .flatten()
            .collect(),
        difference => mismatch
            .sides
            .iter()
            .map(|side| one_side(job, difference, side))
            .collect(),
    };
    if !mismatch.absent.is_empty() {
        all.push(sides::without_location(
            job.ranks(&mismatch.absent),
            "had not reached it",
        ));
    }
    all
}

/// It spells out what differs, where a call's usual text leaves that out.
fn one_side(job: &AlignedJob, difference: Difference, side: &[CallRef]) -> Side {
    let (text, signature) = (calls::text(job, side[0]), job.call(side[0]).signature());
    let text = match difference {
        Difference::ReduceOp if signature.reduce_op == "SUM" => format!("{text} SUM"),
        Difference::Shape if signature.op == Op::AllGather && !signature.outputs.is_empty() => {
            format!(
                "{text} into {} elements",
                total_elements(&signature.outputs)
            )
        }
        _ => text,
    };
    sides::with_wait(job, side, text)
}

fn split(job: &AlignedJob, sender: CallRef, receiver: CallRef) -> Option<Vec<Side>> {
    let (members, from, to) = (
        &job.group_of(sender).ranks,
        job.rank(sender),
        job.rank(receiver),
    );
    let sent = job.call(sender).signature().send_splits[members.position(to)? as usize];
    let expected = job.call(receiver).signature().recv_splits[members.position(from)? as usize];
    Some(vec![
        sides::side(
            job,
            &[sender],
            format!("sends {sent} elements to rank {to}"),
        ),
        sides::side(
            job,
            &[receiver],
            format!("expects {expected} elements from rank {from}"),
        ),
    ])
}
