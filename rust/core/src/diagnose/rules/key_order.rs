//! Calls that match in every way, made from one loop that the ranks ran over its keys in different
//! orders.

use std::collections::BTreeMap;

use crate::align::{Group, Member};
use crate::diagnose::shared::subject;
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, SharedHistory, largest_first};
use crate::model::{CallId, CallRef, Event, EventLog, LoopKey};
use crate::report::Side;
use crate::wording::phrases::in_step;
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "key-order",
    title: "Ranks ran one loop of collectives over the same keys in different orders",
    meaning: "The calls match in every way, so nothing fails, but each sums one key's value with \
        another's. This is a warning.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "loop over `sorted(...)`: a dict keeps the order in which this rank filled it, and a \
        set has none",
    example: r#"
         names = ["loss", "accuracy"]
         metrics = {name: torch.ones(1) for name in (reversed(names) if rank == 1 else names)}
        -for name in metrics:
        +for name in sorted(metrics):
             dist.all_reduce(metrics[name])
    "#,
};

pub struct KeyOrder {
    /// The first call that paired different keys, by key.
    sides: Vec<Vec<CallRef>>,
    blame: Blame<CallRef>,
    causes: Vec<Link>,
}

pub fn check(job: &AlignedJob) -> Option<KeyOrder> {
    let (group, seq) = job
        .alignment
        .groups
        .iter()
        .find_map(|group| Some((group, first_crossing(job, group)?)))?;
    let mut by_key: BTreeMap<&str, Vec<CallRef>> = BTreeMap::new();
    for call in group
        .members
        .iter()
        .filter_map(|member| member.find(job, seq))
    {
        if let Some(key) = key_of(job, call) {
            by_key.entry(&key.value).or_default().push(call);
        }
    }
    let sides = largest_first(by_key.into_values());
    let blame = Blame::decide(
        &SharedHistory::new(job, sides.concat()),
        &sides,
        group.ranks.len() - group.members.len(),
    );
    let mut causes = Vec::from_iter(causes::of_loop_keys(job, &blame.odd, &blame.rest));
    causes.extend(causes::of_innermost(job, &blame.odd));
    Some(KeyOrder {
        sides,
        blame,
        causes,
    })
}

fn key_of(job: &AlignedJob, call: CallRef) -> Option<&LoopKey> {
    job.call(call).site().key.as_ref()
}

fn first_crossing(job: &AlignedJob, group: &Group) -> Option<u32> {
    let mut members = group.distinct_members();
    members.retain(|member| {
        job.trace(member.trace)
            .stream
            .sites
            .iter()
            .any(|site| site.key.is_some())
    });
    let (first, rest) = members.split_first()?;
    rest.iter()
        .filter_map(|other| first_crossing_of_two(job, first, other))
        .min()
}

/// Different keys alone prove nothing, since each rank may loop over its own files. The same keys
/// in another order do.
fn first_crossing_of_two(job: &AlignedJob, a: &Member, b: &Member) -> Option<u32> {
    let log = job.log(a.trace)?;
    // For each key, how many more times `a` has had it than `b` since they began to differ.
    let mut surplus: BTreeMap<&str, i32> = BTreeMap::new();
    let mut began = None;
    for call in a.collectives(job) {
        let theirs = b.find(job, call.seq).and_then(|call| key_of(job, call));
        let keys = call
            .site()
            .key
            .as_ref()
            .zip(theirs)
            .filter(|(ours, theirs)| ours.at == theirs.at);
        // Training between two calls means that the loop is over data, which each rank may shuffle
        // as it likes.
        if keys.is_none() || trained_just_before(log, call.id) {
            (began, surplus) = (None, BTreeMap::new());
        }
        let Some((ours, theirs)) = keys.filter(|(ours, theirs)| ours.value != theirs.value) else {
            continue;
        };
        let start = *began.get_or_insert(call.seq);
        for (value, change) in [(&ours.value, 1), (&theirs.value, -1)] {
            if *surplus
                .entry(value)
                .and_modify(|count| *count += change)
                .or_insert(change)
                == 0
            {
                surplus.remove(value.as_str());
            }
        }
        if surplus.is_empty() {
            return Some(start);
        }
    }
    None
}

fn trained_just_before(log: &EventLog, call: CallId) -> bool {
    let before = log.events[..log.position(call)].iter().rev();
    before
        .take_while(|event| !matches!(event, Event::Call(_)))
        .any(|event| matches!(event, Event::Mark(_)))
}

impl Describe for KeyOrder {
    fn describe(self, job: &AlignedJob) -> Draft {
        let reference = self.blame.rest[0];
        let order = if self.blame.is_tie {
            "different orders"
        } else {
            "another order"
        };
        let summary = format!(
            "{} ran a loop of collectives in {order}{}, so its results are mixed up",
            subject(job, &self.blame),
            in_step(job.step(reference))
        );
        Draft {
            sides: self
                .sides
                .iter()
                .filter_map(|side| side_with_key(job, side))
                .collect(),
            causes: self.causes,
            ..Draft::warning(summary, &FIX)
                .blaming(job, &self.blame)
                .at(job, reference)
        }
    }
}

fn side_with_key(job: &AlignedJob, side: &[CallRef]) -> Option<Side> {
    let LoopKey {
        variable, value, ..
    } = key_of(job, side[0])?;
    Some(sides::side(
        job,
        side,
        format!("{} for {variable} = {value}", calls::text(job, side[0])),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    fn looping(keys: [&str; 2], between: &str) -> String {
        format!(
            "all_reduce(key={}) {between} all_reduce(key={}) finished",
            keys[0], keys[1]
        )
    }

    #[test]
    fn the_same_keys_in_another_order() {
        Scenario::new(&[["a", "b"], ["a", "b"], ["b", "a"]].map(|keys| looping(keys, "")))
            .blames(&PAGE, &[2]);
    }

    #[test]
    fn keys_of_each_ranks_own_and_shuffled_batches_are_no_fault() {
        Scenario::new(&[["a", "b"], ["c", "d"]].map(|keys| looping(keys, ""))).is_ok_without(&PAGE);
        Scenario::new(&[["a", "b"], ["b", "a"]].map(|keys| looping(keys, "forward")))
            .is_ok_without(&PAGE);
    }
}
