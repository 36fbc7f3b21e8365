//! Logs in the shapes that launchers and versions of torch give them. The table's own test reads
//! each message by itself.

use std::fmt::Write;

use crate::report::{Report, Status};
use crate::testing::Scenario;

pub(super) fn report(log: &str) -> Report {
    Scenario::of_log(log).report()
}

/// The kind, the culprits and the suspects of the first finding.
#[track_caller]
pub(super) fn assert_verdict(log: &str, kind: &str, culprits: &[u32], suspects: &[u32]) -> Report {
    let report = report(log);
    let first = &report.findings[0];
    let found = (
        first.kind,
        &first.culprit_ranks[..],
        &first.suspect_ranks[..],
    );
    assert_eq!(found, (kind, culprits, suspects), "{report:#?}");
    report
}

pub(super) fn traceback(prefix: &str, error: &str) -> String {
    let lines = [
        "Traceback (most recent call last):",
        "  File \"/srv/train.py\", line 40, in <module>",
        "    main()",
        "  File \"/srv/train.py\", line 31, in main",
        "    step()",
        error,
    ];
    lines.map(|line| format!("{prefix}{line}\n")).concat()
}

/// torchrun's summary, from each rank's exit code.
pub(super) fn summary(codes: &[(u32, i32)]) -> String {
    let mut text = String::new();
    for (rank, code) in codes {
        let pid = 900 + rank;
        writeln!(
            text,
            "  host      : node{}\n  rank      : {rank} (local_rank: {rank})",
            rank / 8
        )
        .unwrap();
        writeln!(text, "  exitcode  : {code} (pid: {pid})").unwrap();
    }
    text
}

fn timeout(rank: u32, group: &str, group_rank: u32, op: &str) -> String {
    let head = format!("[rank{rank}]:[E1225 10:00:00.1 ProcessGroupNCCL.cpp:1]");
    format!(
        "{head} [Rank {group_rank}] Watchdog caught collective operation timeout: \
         WorkNCCL(SeqNum=9, OpType={op}, Timeout(ms)=600000) ran for 600010 milliseconds\n\
         {head} [PG ID {group} PG GUID {group} Rank {group_rank}] failure detected by watchdog, \
         last enqueued work: 9, last completed work: 8\n"
    )
}

pub(super) fn timeouts(ranks: &[u32]) -> String {
    ranks
        .iter()
        .map(|&rank| timeout(rank, "0", rank, ALL_REDUCE))
        .collect()
}

const ALL_REDUCE: &str = "ALLREDUCE, NumelIn=64, NumelOut=64";
const OUT_OF_MEMORY: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB.";
const PEER_CLOSED: &str = "RuntimeError: Connection closed by peer [192.0.2.1]:4312";

#[test]
fn a_ranks_own_error_comes_before_the_timeouts_of_those_who_waited() {
    let log = traceback("[rank2]: ", OUT_OF_MEMORY) + &timeouts(&[0, 1]);
    let report = assert_verdict(&log, "rank-raised", &[2], &[]);
    assert_eq!(
        (report.findings.len(), report.findings[0].causes[0].line),
        (1, 31)
    );
}

#[test]
fn an_error_after_the_timeouts_is_their_echo() {
    let log = timeouts(&[0, 1]) + &traceback("[rank2]: ", "BrokenPipeError: no reader");
    assert_verdict(&log, "waits-for-unseen", &[], &[2]);
}

#[test]
fn torchruns_root_cause_may_be_innocent() {
    let log = timeouts(&[0, 1, 2]) + &summary(&[(3, -15), (0, -6), (2, -6), (1, -6)]);
    assert_verdict(&log, "waits-for-unseen", &[], &[3]);
}

#[test]
fn the_world_is_never_just_the_ranks_that_timed_out() {
    let report = assert_verdict(&timeouts(&[0, 1]), "collective-unfinished", &[], &[0, 1]);
    assert!(
        report.findings[0]
            .summary
            .contains("whether the group has other members")
    );
    let stated = format!("dist_world_size=3\n{}", timeouts(&[0, 1]));
    assert_verdict(&stated, "waits-for-unseen", &[], &[2]);
}

#[test]
fn the_sizes_of_a_gather_give_the_size_of_its_group() {
    let gather = |rank| timeout(rank, "0", rank, "ALLGATHER, NumelIn=4, NumelOut=12");
    assert_verdict(&(gather(0) + &gather(1)), "waits-for-unseen", &[], &[2]);
}

#[test]
fn the_absent_member_of_a_strided_group_is_found() {
    let member = |(group_rank, rank)| timeout(rank, "5", group_rank, ALL_REDUCE);
    let log = [(0, 1), (1, 3), (3, 7)].map(member).concat();
    assert_verdict(&log, "waits-for-unseen", &[], &[5]);
}

#[test]
fn a_paste_of_few_ranks_suspects_none_of_the_rest() {
    assert_verdict(&timeouts(&[97]), "waits-for-unseen", &[], &[]);
}

#[test]
fn dump_signals_alone_show_the_idle_rank() {
    let signal = |(rank, enqueued): (u32, u32)| {
        format!(
            "[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective \
             timeout from  rank 0. Last enqueued NCCL work: {enqueued}, last completed NCCL work: 8.\n"
        )
    };
    assert_verdict(
        &[(0, 9), (1, 8), (2, 9)].map(signal).concat(),
        "missing-collective",
        &[1],
        &[],
    );
}

#[test]
fn a_caught_error_is_no_fault() {
    let caught = "Traceback (most recent call last):\n  File \"data.py\", line 3, in load\nOSError: truncated\n";
    assert_eq!(
        report(&format!("{caught}step 9 loss 1.2\n")).status,
        Status::Inconclusive
    );
    assert_eq!(
        report(&format!("{caught}Process 7 exits successfully.\n")).status,
        Status::Ok
    );
    let at_top = traceback("", "ImportError: no apex") + &"step 9 loss 1.2\n".repeat(50);
    assert_eq!(report(&at_top).status, Status::Inconclusive);
    assert_verdict(
        &(at_top + &summary(&[(0, -15), (1, -9)])),
        "rank-killed",
        &[1],
        &[],
    );
}

#[test]
fn an_error_without_a_prefix_is_of_the_one_rank_that_exited_with_it() {
    let errors = traceback("", PEER_CLOSED) + &traceback("", "KeyError: 'label'");
    assert_verdict(
        &(errors.clone() + &summary(&[(0, -15), (1, 1)])),
        "rank-raised",
        &[1],
        &[],
    );
    assert_verdict(
        &(errors.clone() + &summary(&[(0, 1), (1, 1)])),
        "rank-raised",
        &[],
        &[0, 1],
    );
    let report = assert_verdict(&errors, "rank-raised", &[], &[]);
    assert!(
        report.findings[0]
            .summary
            .starts_with("a process raised KeyError")
    );
}

#[test]
fn a_collective_that_fails_in_a_handler_does_not_hide_the_error() {
    let chained = "[rank1]: During handling of the above exception, another exception occurred:\n";
    let log = traceback("[rank1]: ", "KeyError: 'label'")
        + chained
        + &traceback("[rank1]: ", PEER_CLOSED);
    let report = assert_verdict(
        &(log + &traceback("[rank0]: ", PEER_CLOSED)),
        "rank-raised",
        &[1],
        &[],
    );
    assert_eq!(report.findings[0].summary, "rank 1 raised KeyError");
}

#[test]
fn a_workers_line_is_the_cause_of_a_data_loaders_error() {
    let log = traceback(
        "[rank1]: ",
        "KeyError: Caught KeyError in DataLoader worker process 0.",
    ) + "[rank1]: Original Traceback (most recent call last):\n\
           [rank1]:   File \"/srv/data.py\", line 7, in __getitem__\n\
           [rank1]: KeyError: 'label'\n"
        + &summary(&[(0, -15), (1, 1)]);
    assert_eq!(
        assert_verdict(&log, "rank-raised", &[1], &[]).findings[0].causes[0].line,
        7
    );
}

#[test]
fn slurms_task_is_a_rank_only_without_a_launcher() {
    let killed =
        "srun: error: node1: task 1: Out Of Memory\nsrun: error: node0: task 0: Terminated\n";
    assert_verdict(killed, "rank-killed", &[1], &[]);
    let launched =
        format!("Setting OMP_NUM_THREADS environment variable for each process\n{killed}");
    assert!(
        assert_verdict(&launched, "rank-killed", &[], &[]).findings[0]
            .summary
            .contains("node1")
    );
}

#[test]
fn deepspeeds_last_command_is_not_the_rank_that_failed() {
    let log = "[ERROR] ['python', 'train.py', '--local_rank=7'] exits with return code = -9\n";
    assert_verdict(log, "rank-killed", &[], &[]);
}

#[test]
fn rays_workers_are_known_by_their_pids_and_its_folded_lines_are_noted() {
    let log = "(TorchTrainer pid=1) - (ip=192.0.2.1, pid=10) world_rank=0, local_rank=0\n\
        (TorchTrainer pid=1) - (ip=192.0.2.2, pid=11) world_rank=1, local_rank=0\n\
        (RayTrainWorker pid=10) step 9 [repeated 2x across cluster]\n\
        (raylet) Worker IP address: 192.0.2.2 Worker port: 1 Worker PID: 11 Worker exit type: SYSTEM_ERROR\n";
    let report = assert_verdict(log, "rank-killed", &[1], &[]);
    assert!(report.findings[0].details[0].contains("leaves lines out"));
}

#[test]
fn a_monitored_barrier_names_the_absent_rank() {
    let log = traceback(
        "[rank0]: ",
        "RuntimeError: [Rank 0]: Rank 2 failed to pass monitoredBarrier in 5000 ms",
    );
    assert_verdict(&log, "missing-collective", &[2], &[]);
}

#[test]
fn a_peers_rank_in_another_group_is_not_taken_for_a_global_one() {
    let error = "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving \
        ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout";
    assert_verdict(
        &traceback("[rank1]: ", error),
        "missing-collective",
        &[0],
        &[],
    );
    assert_verdict(&traceback("[rank9]: ", error), "waits-for-unseen", &[], &[]);
}

#[test]
fn the_rank_that_gloo_aborts_for_its_size_is_only_a_suspect() {
    let log = "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n  \
        what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 48 vs 24\n";
    let log = format!(
        "{log}{}{}",
        traceback("[rank0]: ", PEER_CLOSED),
        summary(&[(0, -15), (1, -6)])
    );
    assert_verdict(&log, "shape-mismatch", &[], &[0, 1]);
}

#[test]
fn a_failed_gpu_puts_its_host_on_the_list_to_drain() {
    let log = traceback(
        "[rank1]: ",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    );
    let report = assert_verdict(
        &(log + &summary(&[(0, -15), (1, 1)])),
        "rank-raised",
        &[1],
        &[],
    );
    assert_eq!(report.hosts_to_drain, ["node0"]);
}

#[test]
fn stacks_without_ranks_accuse_no_one() {
    let dump = |(pid, frame): (u32, &str)| {
        format!(
            "Process {pid}: python train.py\nThread {pid} (idle): \"MainThread\"\n    {frame}\n    <module> (train.py:9)\n"
        )
    };
    let (waiting, loading) = (
        "barrier (torch/distributed/distributed_c10d.py:1)",
        "__next__ (torch/utils/data/dataloader.py:1)",
    );
    assert_verdict(
        &[(7, waiting), (9, waiting), (8, loading)]
            .map(dump)
            .concat(),
        "rank-stuck",
        &[],
        &[1],
    );
}

#[test]
fn ncclras_shows_the_rank_that_launched_fewer_calls() {
    let log = "    0         1         2       2        4        4   RUNNING  MISMATCH\n\
        #0-0 (27a079b828ff1a75) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n  \
        3 ranks have launched up to operation 6650\n  \
        Rank 3 has launched up to operation 6649 -- GPU 1 managed by process 42 on node 192.0.2.2\n";
    assert_verdict(log, "missing-collective", &[], &[3]);
    let behind = |log: &str| {
        let named = super::named_by_ncclras(log).into_iter();
        named
            .filter(|(_, lags)| *lags)
            .map(|((_, pid), _)| pid)
            .collect::<Vec<_>>()
    };
    assert_eq!(behind(log), [42]);
    assert!(behind(&log.replace("6649", "6651")).is_empty());
}

#[test]
fn attempts_in_one_file_are_told_apart() {
    let attempt = |rank: u32, pid: u32| {
        let exits = summary(&[(rank, 1), (1 - rank, -15)]).replace("90", &pid.to_string());
        traceback(&format!("[rank{rank}]: "), "ValueError: bad") + &exits
    };
    let report = assert_verdict(
        &(attempt(0, 70) + &attempt(1, 80)),
        "rank-raised",
        &[1],
        &[],
    );
    assert_eq!(report.findings[1].kind, "other-runs");
    let restart = "[default] Worker group FAILED. 1/1 attempts left; will restart worker group\n";
    let report = assert_verdict(
        &(attempt(0, 70) + restart + &attempt(1, 80)),
        "rank-raised",
        &[0],
        &[],
    );
    assert_eq!(report.attempts.len(), 2);
}

#[test]
fn a_paste_that_is_wrapped_at_any_width_gives_the_same_verdict() {
    let log = timeouts(&[0, 1]) + &timeout(2, "0", 2, "BROADCAST, NumelIn=64, NumelOut=64");
    for width in [60, 72, 79, 80, 100, 120, 132] {
        let rows = log.lines().flat_map(|line| line.as_bytes().chunks(width));
        let wrapped: String = rows
            .map(|row| String::from_utf8_lossy(row) + "\n")
            .collect();
        assert_verdict(&wrapped, "op-mismatch", &[2], &[]);
    }
}

#[test]
fn a_paste_that_is_cut_anywhere_accuses_no_innocent_rank() {
    let log = traceback("[rank1]: ", OUT_OF_MEMORY)
        + &timeouts(&[0, 2])
        + &summary(&[(0, -6), (1, 1), (2, -6)]);
    for cut in (1..log.len()).step_by(7) {
        for part in [&log[..cut], &log[cut..]] {
            let report = report(part);
            let mut accused = report
                .findings
                .iter()
                .flat_map(|finding| &finding.culprit_ranks);
            assert!(accused.all(|&rank| rank == 1), "{part}\n{report:#?}");
        }
    }
}

#[test]
fn no_flood_of_one_message_pushes_out_a_rare_one() {
    let flood =
        "a:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE\n".repeat(120_000);
    let log = format!("{flood}{}{flood}", traceback("[rank1]: ", OUT_OF_MEMORY));
    let excerpts = super::scan::scan(&mut log.as_bytes()).unwrap();
    assert!(
        excerpts.omits_messages
            && excerpts
                .texts
                .iter()
                .any(|text| text.contains(OUT_OF_MEMORY))
    );
}

#[test]
fn a_paste_may_begin_with_an_error_of_several_lines() {
    let log = "RuntimeError: Expected to have finished reduction in the prior iteration\n\
               and so on\nand on\n\
               Parameter indices which did not receive grad for rank 3: 8 9\n";
    assert_verdict(log, "rank-raised", &[], &[3]);
}
