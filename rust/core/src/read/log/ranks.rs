//! Finds the global rank of each fact, from lines that give two names of one process.

use std::collections::BTreeSet;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::fact::{Fact, GroupTag, What, Who};
use crate::model::{Rank, RankNaming, sorted};

/// Nodes with more ranks than this are rare, so a higher rank shows that there are several nodes.
const RANKS_ON_A_NODE: u32 = 8;

/// A launcher starts its ranks one right after another.
const PIDS_BETWEEN_SIBLINGS: u32 = 64;

/// Gives a rank to every fact that it can.
pub fn resolve(facts: &mut [Fact]) -> RankNaming {
    by_communicator(facts);
    by_group_rank(facts);
    by_task(facts);
    by_pid(facts);
    by_shared_name(facts, |fact| Some((fact.file, fact.who.local_rank?)));
    let naming = by_local_rank(facts);
    by_pid(facts);
    by_elimination(facts);
    naming.max(by_order_of_stacks(facts))
}

fn unnamed(facts: &mut [Fact]) -> impl Iterator<Item = &mut Fact> {
    facts.iter_mut().filter(|fact| fact.who.rank.is_none())
}

/// A name that goes with just one rank stands for it.
fn by_shared_name<K: Eq + Hash>(facts: &mut [Fact], name: impl Fn(&Fact) -> Option<K>) {
    let mut ranks: FxHashMap<K, Option<Rank>> = FxHashMap::default();
    for fact in facts.iter().filter(|fact| fact.who.rank.is_some()) {
        if let Some(name) = name(fact) {
            let known = ranks.entry(name).or_insert(fact.who.rank);
            known.take_if(|known| Some(*known) != fact.who.rank);
        }
    }
    for fact in unnamed(facts) {
        fact.who.rank = name(fact).and_then(|name| *ranks.get(&name)?);
    }
}

/// Programs spell a host in different ways, so a pid that is unique counts by itself.
fn by_pid(facts: &mut [Fact]) {
    by_shared_name(facts, |fact| Some((fact.who.pid?, fact.who.host.clone())));
    by_shared_name(facts, |fact| fact.who.pid);
}

/// The largest communicator is the world, if each of its ranks has one process.
fn by_communicator(facts: &mut [Fact]) {
    let size = |fact: &Fact| match fact.what {
        What::InCommunicator { size, .. } | What::WorldSize(size) => Some(size),
        _ => None,
    };
    let world = facts.iter().filter_map(size).max();
    let in_world = |fact: &Fact| match fact.what {
        What::InCommunicator { rank, size } if Some(size) == world => Some(rank),
        _ => None,
    };
    let process = |fact: &Fact| Some((in_world(fact)?, fact.who.pid, fact.who.host.clone()));
    let processes = sorted(facts.iter().filter_map(process));
    if processes.windows(2).all(|pair| pair[0].0 != pair[1].0) {
        unnamed(facts).for_each(|fact| fact.who.rank = in_world(fact));
    }
}

/// Older versions of torch give only a rank within the group, and mostly that group is the world.
fn by_group_rank(facts: &mut [Fact]) {
    let is_of_subgroup = |fact: &Fact| {
        let differs = fact
            .who
            .rank
            .zip(fact.who.group_rank)
            .is_some_and(|(a, b)| a != b);
        differs || !fact.group.as_ref().is_none_or(GroupTag::is_default)
    };
    if !facts.iter().any(is_of_subgroup) {
        unnamed(facts).for_each(|fact| fact.who.rank = fact.who.group_rank);
    }
}

/// A task is a rank, unless it is a launcher with several.
fn by_task(facts: &mut [Fact]) {
    let has_launcher = facts.iter().any(|fact| {
        let Who {
            rank,
            task,
            local_rank,
            ..
        } = fact.who;
        matches!(fact.what, What::LauncherRan | What::ToldToStop)
            || local_rank.is_some()
            || rank.zip(task).is_some_and(|(rank, task)| rank != task)
    });
    let highest =
        |number: fn(&Who) -> Option<u32>| facts.iter().filter_map(|fact| number(&fact.who)).max();
    let agrees_somewhere = facts
        .iter()
        .any(|fact| fact.who.task.is_some() && fact.who.task == fact.who.rank);
    let has_enough_tasks = highest(|who| who.rank) <= highest(|who| who.task);
    if !has_launcher && (has_enough_tasks || agrees_somewhere) {
        unnamed(facts).for_each(|fact| fact.who.rank = fact.who.task);
    }
}

/// A file's local ranks are at one distance from the global ones, if it is of one node.
fn by_local_rank(facts: &mut [Fact]) -> RankNaming {
    let mut offsets: FxHashMap<usize, BTreeSet<Option<u32>>> = FxHashMap::default();
    for fact in facts.iter() {
        if let Some((rank, local)) = fact.who.rank.zip(fact.who.local_rank) {
            offsets
                .entry(fact.file)
                .or_default()
                .insert(rank.checked_sub(local));
        }
    }
    let with_local_ranks = facts.iter().filter(|fact| fact.who.local_rank.is_some());
    let nodes = sorted(with_local_ranks.map(|fact| (fact.file, fact.who.task)));
    let may_be_first_node = nodes.len() == 1
        && facts
            .iter()
            .all(|fact| fact.who.rank < Some(RANKS_ON_A_NODE));
    let has_global_ranks = facts.iter().any(|fact| fact.who.rank.is_some());
    let mut naming = RankNaming::Global;
    for fact in unnamed(facts) {
        let Some(local) = fact.who.local_rank else {
            continue;
        };
        match offsets.get(&fact.file) {
            Some(offsets) if offsets.len() == 1 => {
                fact.who.rank = offsets.first().and_then(|&offset| Some(offset? + local));
            }
            None if may_be_first_node => {
                fact.who.rank = Some(local);
                naming = if has_global_ranks {
                    naming
                } else {
                    RankNaming::Local
                };
            }
            _ => {}
        }
    }
    naming
}

/// torchrun names the processes that it stops only by pid, and it started them in order of rank.
fn by_elimination(facts: &mut [Fact]) {
    let mut by_file: FxHashMap<usize, Vec<&mut Fact>> = FxHashMap::default();
    let of_children = |fact: &&mut Fact| {
        matches!(fact.what, What::ToldToStop | What::Exited(_)) && fact.who.pid.is_some()
    };
    for fact in facts.iter_mut().filter(of_children) {
        by_file.entry(fact.file).or_default().push(fact);
    }
    for children in by_file.values_mut() {
        children.sort_by_key(|fact| fact.who.pid);
    }
    // One file may have the words of several nodes' launchers.
    let are_siblings = |a: &&mut Fact, b: &&mut Fact| {
        b.who
            .pid
            .zip(a.who.pid)
            .is_some_and(|(b, a)| b - a <= PIDS_BETWEEN_SIBLINGS)
    };
    for children in by_file
        .values_mut()
        .flat_map(|all| all.chunk_by_mut(are_siblings))
    {
        let pids = sorted(children.iter().filter_map(|fact| fact.who.pid));
        let position = |who: &Who| pids.binary_search(&who.pid?).ok().map(|index| index as u32);
        let known = children
            .iter()
            .map(|fact| &fact.who)
            .filter(|who| who.local_rank.is_some());
        let first_rank = |who: &Who| {
            who.rank?
                .checked_sub(position(who).filter(|&own| Some(own) == who.local_rank)?)
        };
        if let [Some(first)] = sorted(known.map(first_rank))[..] {
            for fact in children {
                fact.who.rank = fact.who.rank.or(position(&fact.who).map(|own| first + own));
            }
        }
    }
}

/// Stacks that nothing ties to ranks can still be compared with each other.
fn by_order_of_stacks(facts: &mut [Fact]) -> RankNaming {
    if facts.iter().any(|fact| fact.who.rank.is_some()) {
        return RankNaming::Global;
    }
    let key = |(index, fact): (usize, &Fact)| {
        matches!(fact.what, What::Stood(_)).then(|| fact.who.pid.ok_or(index))
    };
    let processes = sorted(facts.iter().enumerate().filter_map(key));
    for (index, fact) in facts.iter_mut().enumerate() {
        let position = key((index, fact)).and_then(|key| processes.binary_search(&key).ok());
        fact.who.rank = position.map(|index| index as Rank);
    }
    if processes.is_empty() {
        RankNaming::Global
    } else {
        RankNaming::ByPid
    }
}
