//! The answer of NCCL's RAS service, as text or as JSON. It counts the collectives that each rank
//! has launched on each communicator.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::log;

/// Each process that an answer names, by its address and its pid, and whether it is behind its
/// peers or gave no answer. The text names only those that stand out.
pub type Processes = BTreeMap<(String, u32), bool>;

#[derive(Deserialize)]
struct Answer {
    communicators: Vec<Communicator>,
}

#[derive(Deserialize)]
struct Communicator {
    ranks: Vec<Member>,
    #[serde(default)]
    missing_ranks: Vec<Member>,
}

#[derive(Deserialize)]
struct Member {
    host: String,
    pid: u32,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    collective_counts: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(default)]
    unresponsive: bool,
}

impl Member {
    fn process(&self) -> (String, u32) {
        (self.host.clone(), self.pid)
    }
}

impl Communicator {
    /// Those that launched fewer calls of some kind than most did, and those that gave no answer.
    fn lagging(&self) -> BTreeSet<(String, u32)> {
        let mut votes: BTreeMap<(&str, u64), usize> = BTreeMap::new();
        for (kind, &count) in self.ranks.iter().flat_map(|own| &own.collective_counts) {
            *votes.entry((kind, count)).or_default() += 1;
        }
        let mut usual: BTreeMap<&str, (usize, u64)> = BTreeMap::new();
        for ((kind, count), members) in votes {
            let best = usual.entry(kind).or_default();
            *best = (members, count).max(*best);
        }
        let is_behind = |own: &&Member| {
            let mut counts = own.collective_counts.iter();
            counts.any(|(kind, &count)| count < usual[kind.as_str()].1)
        };
        let silent = self
            .missing_ranks
            .iter()
            .filter(|own| own.status.unresponsive);
        let behind = self.ranks.iter().filter(is_behind);
        behind.chain(silent).map(Member::process).collect()
    }
}

/// Text that is no answer names no process.
pub fn processes(answer: &str) -> Processes {
    let Ok(Answer { communicators }) = serde_json::from_str(answer) else {
        return log::named_by_ncclras(answer);
    };
    let (mut lagging, mut waiting) = (BTreeSet::new(), BTreeSet::new());
    for communicator in &communicators {
        let behind = communicator.lagging();
        let members = communicator.ranks.iter().map(Member::process);
        waiting.extend(members.filter(|own| !behind.is_empty() && !behind.contains(own)));
        lagging.extend(behind);
    }
    // A rank that waits on one communicator falls behind on its others.
    let members = communicators
        .iter()
        .flat_map(|own| own.ranks.iter().chain(&own.missing_ranks));
    let judged = |own: (String, u32)| {
        (
            own.clone(),
            lagging.contains(&own) && !waiting.contains(&own),
        )
    };
    members.map(Member::process).map(judged).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    fn lagging(communicators: &[&[(u32, u64)]]) -> Vec<u32> {
        let member = |&(pid, count): &(u32, u64)| json!({"host": "10.0.0.1", "pid": pid, "collective_counts": {"AllReduce": count}});
        let all = communicators
            .iter()
            .map(|members| json!({"ranks": members.iter().map(member).collect::<Vec<_>>()}));
        let answer = json!({"communicators": all.collect::<Vec<_>>()}).to_string();
        let found = super::processes(&answer).into_iter();
        found
            .filter(|(_, lags)| *lags)
            .map(|((_, pid), _)| pid)
            .collect()
    }

    #[test]
    fn only_the_end_of_a_chain_of_waits_is_behind() {
        assert_eq!(lagging(&[&[(1, 9), (2, 8)], &[(2, 5), (3, 4)]]), [3]);
        assert!(lagging(&[&[(1, 9), (2, 8), (3, 8)]]).is_empty());
    }
}
