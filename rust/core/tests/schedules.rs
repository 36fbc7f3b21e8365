//! Random valid schedules with one planted fault, or none, must give back exactly that.

mod support;

use fastrand::Rng;
use support::{Call, End, Plan, analyze, call, errors};
use tracediff_core::model::{Op, Rank};
use tracediff_core::report::Status;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Op,
    Shape,
    Dtype,
    Root,
    ReduceOp,
    Stuck,
    Raised,
    Killed,
    Exited,
}

/// A collective or a transfer, with the call that each rank in it makes.
type Meeting = Vec<(Rank, Call)>;

fn groups(random: &mut Rng) -> Vec<Vec<Rank>> {
    let world: Vec<Rank> = (0..random.u32(3..=64)).collect();
    let mut groups = vec![world.clone()];
    for _ in 0..random.usize(0..6) {
        let mut members = world.clone();
        random.shuffle(&mut members);
        members.truncate(random.usize(3..=world.len()));
        if random.bool() {
            members.sort_unstable();
        }
        groups.push(members);
    }
    groups
}

fn collective(random: &mut Rng, groups: &[Vec<Rank>], group: usize, op: Op) -> Meeting {
    let root = (op == Op::Broadcast).then(|| random.u32(0..groups[group].len() as u32));
    let call = call(group, op, random.u64(1..5), root);
    groups[group].iter().map(|&rank| (rank, call.clone())).collect()
}

fn meeting(random: &mut Rng, groups: &[Vec<Rank>]) -> Meeting {
    let group = random.usize(0..groups.len());
    let size = groups[group].len() as u32;
    match [Op::AllReduce, Op::Broadcast, Op::AllGather, Op::Barrier, Op::Send][random.usize(0..5)] {
        Op::Send => {
            let (from, elements) = (random.u32(0..size), random.u64(1..5));
            let to = (from + random.u32(1..size)) % size;
            let ends = [(from, Op::Send, to), (to, Op::Recv, from)];
            ends.map(|(own, op, peer)| (groups[group][own as usize], call(group, op, elements, Some(peer)))).into()
        }
        op => collective(random, groups, group, op),
    }
}

/// Runs the meetings with blocking calls, until the broken one and all that depends on it can go no further.
fn simulate(groups: Vec<Vec<Rank>>, meetings: &[Meeting], broken: usize, culprit: Rank, fault: Fault) -> Plan {
    let mut ranks = vec![(Vec::new(), End::Finished); groups[0].len()];
    let (held_up, culprit_end) = match fault {
        Fault::Stuck => (End::Blocked, Some(End::Stuck)),
        Fault::Raised => (End::LostPeers, Some(End::Raised)),
        Fault::Killed => (End::LostPeers, Some(End::Killed)),
        Fault::Exited => (End::Blocked, Some(End::Finished)),
        _ => (End::Blocked, None),
    };
    let mut stopped = vec![false; ranks.len()];
    for (index, meeting) in meetings.iter().enumerate() {
        if let Some(end) = culprit_end.filter(|_| index == broken) {
            (stopped[culprit as usize], ranks[culprit as usize].1) = (true, end);
        }
        let silent = matches!(fault, Fault::None | Fault::ReduceOp);
        let fails = (index == broken && !silent) || meeting.iter().any(|(rank, _)| stopped[*rank as usize]);
        for (rank, call) in meeting.iter().map(|(rank, call)| (*rank as usize, call)) {
            if !stopped[rank] {
                ranks[rank].0.push(call.clone());
                (stopped[rank], ranks[rank].1) = if fails { (true, held_up) } else { (false, End::Finished) };
            }
        }
    }
    Plan::new(groups, ranks)
}

#[test]
fn a_planted_fault_comes_back_exactly() {
    use Fault as F;
    let faults = [F::None, F::Op, F::Shape, F::Dtype, F::Root, F::ReduceOp, F::Stuck, F::Raised, F::Killed, F::Exited];
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let (groups, fault) = (groups(random), faults[seed as usize % faults.len()]);
        let mut meetings: Vec<Meeting> = (0..random.usize(1..40)).map(|_| meeting(random, &groups)).collect();
        let (broken, group) = (random.usize(0..=meetings.len()), random.usize(0..groups.len()));
        let mut planted =
            collective(random, &groups, group, if fault == F::Root { Op::Broadcast } else { Op::AllReduce });
        let (culprit, odd) = &mut planted[random.usize(0..groups[group].len())];
        let (culprit, signature) = (*culprit, &mut odd.signature);
        let kind = match fault {
            F::Op => (signature.op = Op::AllGather, "op-mismatch").1,
            F::Shape => (signature.inputs[0].shape[0] += 1, "shape-mismatch").1,
            F::Dtype => (signature.inputs[0].dtype = "int32".into(), "dtype-mismatch").1,
            F::Root => (signature.root = Some(u32::from(signature.root == Some(0))), "root-mismatch").1,
            F::ReduceOp => (signature.reduce_op = "MAX".into(), "reduce-op-mismatch").1,
            F::Stuck => "rank-stuck",
            F::Raised => "rank-raised",
            F::Killed => "rank-killed",
            F::Exited => "rank-exited",
            F::None => "",
        };
        meetings.insert(broken, planted);
        let on_group = |meeting: &&Meeting| meeting[0].1.group == group && !meeting[0].1.signature.op.is_transfer();
        let seq = meetings[..=broken].iter().filter(on_group).count() as u32;

        let folder = tempfile::tempdir().unwrap();
        let mut files = simulate(groups, &meetings, broken, culprit, fault).write(folder.path());
        let report = analyze(&files, 1).report;
        random.shuffle(&mut files);
        assert_eq!(analyze(&files, 4).report, report, "seed {seed}");
        if fault == F::None {
            assert_eq!((report.status, report.findings), (Status::Ok, Vec::new()), "seed {seed}");
            continue;
        }
        let found: Vec<_> =
            errors(&report).iter().map(|finding| (finding.kind, finding.culprit_ranks.clone())).collect();
        assert_eq!(found, [(kind, vec![culprit])], "seed {seed}: {report:#?}");
        // Where the culprit made no call, any of those that wait only for it may have been its next.
        let collective = report.findings[0].collective.as_ref().unwrap();
        if kind.ends_with("mismatch") {
            assert_eq!(
                (collective.group.as_str(), collective.seq),
                (group.to_string().as_str(), Some(seq)),
                "seed {seed}"
            );
        } else {
            assert!(collective.ranks.contains(&culprit), "seed {seed}");
        }
    }
}
