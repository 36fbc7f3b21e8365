//! What a log says after the job's end, or of another start, is not taken for the cause, nor denied.

use super::tests::{assert_verdict, report, summary, timeouts, traceback};
use crate::report::Report;

fn text(report: &Report) -> String {
    format!("{:?}", report.findings)
}

const CANCELLED: &str =
    "*** JOB 1 ON node1 CANCELLED AT 2026-06-22T17:02:09 DUE TO TIME LIMIT ***\n";

#[test]
fn a_rank_that_raised_after_the_timeout_is_not_silent() {
    let log = timeouts(&[1]) + &traceback("[rank0]: ", "torch.OutOfMemoryError: no room");
    let said = text(&assert_verdict(&log, "waits-for-unseen", &[], &[0]));
    assert!(
        said.contains("after that, rank 0 raised OutOfMemoryError") && !said.contains("silent"),
        "{said}"
    );
}

#[test]
fn an_error_is_said_to_come_before_the_end_only_if_it_does() {
    let error = traceback("", "KeyError: 'mask'").replace("<module>", "work");
    assert!(!text(&report(&format!("{CANCELLED}{error}"))).contains("KeyError"));
    assert!(text(&report(&format!("{error}{CANCELLED}"))).contains("KeyError"));
}

#[test]
fn a_crash_beside_an_error_is_shown() {
    let log = traceback("[rank1]: ", "ValueError: bad shape") + &summary(&[(0, -7), (1, 1)]);
    assert!(text(&assert_verdict(&log, "rank-raised", &[1], &[])).contains("SIGBUS"));
}

#[test]
fn a_rank_that_raises_after_its_exit_is_of_another_run() {
    let first = traceback("", "ImportError: no such name") + &summary(&[(0, 1), (1, 1)]);
    let log = first + &traceback("[rank1]: ", "ValueError: bad shape");
    let said = text(&assert_verdict(&log, "rank-raised", &[], &[1]));
    assert!(
        said.contains("ValueError") && !said.contains("901"),
        "{said}"
    );
}

#[test]
fn a_later_start_that_does_not_fail_is_mentioned() {
    let start = "Setting OMP_NUM_THREADS environment variable for each process to be 1\n";
    let stopped = format!("{start}Received Signals.SIGINT death signal, shutting down workers\n");
    assert!(!text(&report(&stopped)).contains("later start"));
    assert!(text(&report(&format!("{stopped}{start}step 1\n"))).contains("later start"));
}

#[test]
fn a_worker_of_ray_that_left_a_traceback_was_not_killed() {
    let died = "Worker IP address: 192.0.2.1 Worker port: 1 Worker PID: 77 Worker exit type: SYSTEM_ERROR Worker exit detail: ";
    let log = format!(
        "{died}{}",
        traceback("", "ImportError: undefined symbol").replace("<module>", "work")
    );
    assert!(
        text(&assert_verdict(&log, "rank-raised", &[], &[]))
            .contains("process 77 on 192.0.2.1 raised ImportError")
    );
}

#[test]
fn a_group_with_every_rank_of_the_job_has_no_other_members() {
    let log = format!(
        "dist_world_size=2\n{}",
        timeouts(&[0, 1]).replace("GUID 0", "GUID 1")
    );
    assert!(!text(&report(&log)).contains("other members"));
}

#[test]
fn a_job_does_not_train_on_after_an_error_that_ended_a_rank() {
    let training = "step 7 loss 0.5\n".repeat(500);
    let log = traceback("[rank0]: ", "ValueError: bad shape")
        + &training
        + &traceback("", "NameError: no x");
    assert!(text(&report(&log)).contains("raised NameError"));
}

#[test]
fn an_endless_line_of_one_word_does_not_crowd_out_the_error() {
    let log = "Error".repeat(150_000) + "\n[rank1]: ValueError: the end\n";
    assert!(text(&report(&log)).contains("rank 1 raised ValueError"));
}

#[test]
fn a_process_that_lingers_after_its_error_is_the_cause_of_the_timeout() {
    let error = traceback("", "torch.OutOfMemoryError: no room");
    let rest = "uploading\n".repeat(9000) + &timeouts(&[1]) + &summary(&[(1, -6)]);
    let said = |log: String| text(&report(&log));
    assert!(said(format!("step 7 loss 0.5\n{error}{rest}")).contains("raised OutOfMemoryError"));
    assert!(
        !said(format!("step 7 loss 0.5\nKeyboardInterrupt\n{error}{rest}")).contains("rank-raised")
    );
    assert!(!said(format!("{error}step 7 loss 0.5\n{rest}")).contains("OutOfMemoryError"));
}

#[test]
fn another_error_at_the_end_of_the_file_is_mentioned() {
    let first = traceback("[rank0]: ", "ValueError: bad shape");
    let last = traceback("", "NameError: no x");
    let log = format!("{first}{}{last}", "loading\n".repeat(60));
    assert!(text(&report(&log)).contains("at its end a process raised NameError"));
    assert!(!text(&report(&format!("{first}{last}"))).contains("at its end"));
}

#[test]
fn the_reason_of_an_nccl_error_is_read_past_its_result_code() {
    let more = "ncclUnhandledCudaError: Call failed.\nLast error:\nFailed to CUDA calloc 4 bytes\n";
    let log = traceback(
        "",
        "torch.distributed.DistBackendError: NCCL error in: x.cpp:1",
    ) + more;
    let said = text(&report(&log));
    assert!(
        said.contains("Failed to CUDA calloc") && said.contains("ran out of memory"),
        "{said}"
    );
}

#[test]
fn a_replica_is_no_rank() {
    let said = |name: &str| {
        text(&report(&traceback(
            &format!("({name} pid=7) "),
            "KeyError: 'x'",
        )))
    };
    assert!(said("Core_DP0").contains("process 7 raised"));
    assert!(said("Worker_TP1").contains("rank 1 raised"));
}

#[test]
fn a_launchers_banner_does_not_hide_the_reason() {
    let log = "train.py: error: unrecognized arguments: --p\nThe job has been aborted.\n  Process name: [[1,1],2]\n";
    assert!(text(&report(log)).contains("unrecognized arguments"));
}

#[test]
fn tracebacks_are_not_counted_as_processes() {
    let said = |prefix: &str| text(&report(&traceback(prefix, "KeyError: 'x'").repeat(2)));
    assert!(said("").contains("KeyError was raised 2 times"));
    assert!(said("(Engine pid=7) ").contains("process 7 raised KeyError"));
}

#[test]
fn a_rank_whose_error_ends_it_again_is_of_another_run() {
    let run = |message: &str, exited: u32| {
        traceback("[rank0]: ", &format!("KeyError: {message}")) + &summary(&[(exited, 1)])
    };
    let said = text(&report(&(run("'first'", 1) + &run("'second'", 2))));
    assert!(
        said.contains("'second'") && !said.contains("'first'"),
        "{said}"
    );
}

#[test]
fn a_launcher_that_saw_only_a_signal_shows_a_stop() {
    let log =
        "[launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -15\n";
    assert!(text(&assert_verdict(log, "job-cancelled", &[], &[])).contains("SIGTERM"));
}
