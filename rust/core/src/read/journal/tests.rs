//! A journal that is cut, damaged, wrapped or still growing.

use std::fs;

use super::Tail;
use crate::journal::{EncodedSite, Site, Writer};
use crate::model::{FileProblem, Op, Signature};
use crate::read::{Depth, read_bytes};
use crate::report::Status;
use crate::testing::{Scenario, analyze, errors};

fn calls(sizes: impl Iterator<Item = u64>) -> String {
    sizes
        .map(|size| format!("all_reduce(size={size}) "))
        .collect::<Vec<_>>()
        .concat()
}

fn steady_calls(count: u64) -> String {
    calls((0..count).map(|index| 1 + index % 3))
}

fn steady(count: u64) -> Scenario {
    Scenario::new(&vec![steady_calls(count) + "finished"; 3])
}

#[test]
fn a_journal_cut_at_any_byte_keeps_its_whole_records_and_accuses_no_one() {
    let folder = tempfile::tempdir().unwrap();
    let files = steady(8).write(folder.path());
    let whole = fs::read(&files[1]).unwrap();
    let mut calls_before = 0;
    for length in 0..whole.len() {
        let found = read_bytes("cut", &whole[..length], Depth::Tables);
        let calls = found.traces.first().map_or(0, |trace| trace.calls().len());
        assert!(
            (calls_before..=calls_before + 1).contains(&calls),
            "at {length}"
        );
        calls_before = calls;
        fs::write(&files[1], &whole[..length]).unwrap();
        let report = analyze(&files, 1).report;
        assert_eq!(report.status, Status::Ok, "at {length}: {report:#?}");
        assert!(
            report
                .findings
                .iter()
                .any(|finding| finding.kind == "damaged-input"),
            "at {length}: {report:#?}"
        );
    }
    assert_eq!(calls_before, 8);
}

#[test]
fn a_flipped_bit_never_becomes_an_accusation() {
    let folder = tempfile::tempdir().unwrap();
    let files = steady(8).write(folder.path());
    let whole = fs::read(&files[1]).unwrap();
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << (at % 8);
        fs::write(&files[1], damaged).unwrap();
        assert_eq!(errors(&analyze(&files, 1).report).len(), 0, "at {at}");
    }
}

#[test]
fn journals_that_wrapped_at_different_points_still_align() {
    // A group is used only at the start, and calls that only rank 0 makes move the point at which
    // it wraps.
    let ending_with = |odd_call: &str| {
        let (half, own) = (steady_calls(6000), "barrier(group=2) ".repeat(777));
        let script =
            |own: &str, last: &str| format!("barrier(group=1) {half} {own} {half} {last} finished");
        let scripts = [
            script(&own, "all_reduce"),
            script("", "all_reduce"),
            script("", odd_call),
        ];
        Scenario::new(&scripts)
            .groups(&[&[0, 1, 2][..], &[0]])
            .smallest_journals()
    };
    let report = ending_with("all_reduce").report();
    assert_eq!(
        (report.status, report.findings[0].kind),
        (Status::Ok, "partial-history")
    );

    let folder = tempfile::tempdir().unwrap();
    let files = ending_with("all_reduce(dtype=int32)").write(folder.path());
    assert!(
        files
            .iter()
            .all(|file| fs::metadata(file).unwrap().len() <= 64 << 10)
    );
    let finding = analyze(&files, 2).report.findings.remove(0);
    assert_eq!(
        (finding.culprit_ranks, finding.collective.unwrap().seq),
        (vec![2], Some(12_001))
    );
}

#[test]
fn a_large_job_keeps_the_latest_calls_of_each_rank_and_the_count_of_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let mut scripts = vec![String::new(); 1024];
    scripts[0] = format!("barrier(group=1) {} finished", steady_calls(30_000));
    let files = Scenario::new(&scripts)
        .groups(&[&[0, 1][..]])
        .write(folder.path());
    let read = |depth| {
        read_bytes("journal", &fs::read(&files[0]).unwrap(), depth)
            .traces
            .remove(0)
    };
    let (short, whole) = (read(Depth::Verdict), read(Depth::Tables));
    assert!(short.limits.is_shortened && (5_000..12_000).contains(&short.calls().len()));
    assert_eq!(short.calls().last().unwrap().seq, 30_000);
    assert!(short.counters.iter().any(|own| own.enqueued == 1));
    assert_eq!(
        (whole.calls().len(), whole.limits.lacks_start),
        (30_001, false)
    );
}

#[test]
fn shapes_that_never_recur_stay_within_the_bound() {
    let folder = tempfile::tempdir().unwrap();
    let files = Scenario::new(&[calls(1..20_000) + "finished"])
        .smallest_journals()
        .write(folder.path());
    let trace = read_bytes("journal", &fs::read(&files[0]).unwrap(), Depth::Verdict)
        .traces
        .remove(0);
    assert!(trace.calls().len() > 100 && trace.gaps.is_empty());
    assert!(
        trace
            .calls()
            .all(|call| call.signature().inputs[0].elements() == u64::from(call.seq))
    );
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = fs::read(&steady(1).write(folder.path())[0]).unwrap();
    bytes[8] = 99;
    let problem = read_bytes("journal", &bytes, Depth::Verdict)
        .problems
        .remove(0)
        .problem;
    assert!(
        matches!(problem, FileProblem::NewerJournal { found: 99, .. }),
        "{problem}"
    );
}

#[test]
fn following_a_journal_reads_only_what_is_new() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.tdj");
    let mut writer = Writer::create(&path, 1 << 19).unwrap();
    writer
        .fact(r#"{"fact": "process", "identity": {}, "started_ns": 1}"#)
        .unwrap();
    let group = writer.define_group("0", "", "gloo", 0, &[0], 0);
    let (barrier, site) = (
        Signature {
            op: Op::Barrier,
            ..Signature::default()
        },
        EncodedSite::from(&Site::default()),
    );
    let mut tail = Tail::new(path);
    for round in 1..=400 {
        for _ in 0..100 {
            writer.call(group, &(&barrier).into(), &site, None).unwrap();
        }
        let before = tail.bytes_read;
        tail.poll().unwrap();
        assert!(tail.bytes_read - before < 8 << 10, "round {round}");
        assert_eq!(tail.trace().unwrap().last_call().unwrap().seq, 100 * round);
    }
}
