//! One row a message: its keyword, its pattern, a sample, and what it means.

use super::Message::{self, About, OfMembers, Own};
use super::{Python, Row, Summary};
use crate::model::NetworkErrorKind::{Link, SetUp, Transfer};
use crate::model::{Cancellation, Frame, Op, Signature, Witness};
use crate::read::log::fact::{Call, Exit, What, Who};
use crate::read::log::ncclras::Part;
use crate::read::log::threads::Thread;

macro_rules! rows {
    ($($keyword:literal, $pattern:literal, $sample:literal, $read:expr;)*) => {
        &[$(Row { keyword: $keyword, pattern: $pattern, sample: $sample, read: $read }),*]
    };
}

#[expect(clippy::unnecessary_wraps, reason = "a row returns an option")]
fn of_job(what: What) -> Option<Message> {
    Some(About(vec![Who::default()], what))
}

#[expect(clippy::unnecessary_wraps, reason = "a row returns an option")]
fn of(who: Who, what: What) -> Option<Message> {
    Some(About(vec![who], what))
}

#[expect(clippy::unnecessary_wraps, reason = "a row returns an option")]
fn of_members(own: Option<u32>, ranks: Vec<u32>, what: &What) -> Option<Message> {
    let members = ranks.into_iter().map(|rank| (rank, what.clone())).collect();
    Some(OfMembers { own, members })
}

fn exception(name: &str, message: &str) -> Message {
    Message::Python(Python::Exception {
        name: name.rsplit('.').next().unwrap_or(name).into(),
        message: message.into(),
    })
}

fn tasks(numbers: Vec<u32>, host: &str) -> Vec<Who> {
    // A list of hosts does not say which task ran on which.
    let host = if host.contains(['[', ',']) { "" } else { host };
    let task = |task| {
        Who {
            task: Some(task),
            ..Who::default()
        }
        .on(host)
    };
    numbers.into_iter().map(task).collect()
}

#[rustfmt::skip]
pub const ROWS: &[Row] = rows! {
    // Python
    "Traceback (most", r"Traceback \(most recent call last\)",
        "Traceback (most recent call last):",
        |_| Some(Message::Python(Python::Begins));
    "above exception", r"During handling of the above exception|The above exception was the direct",
        "During handling of the above exception, another exception occurred:",
        |_| Some(Message::Python(Python::Chained));
    "Exception", r"Exception (?:ignored|in thread)",
        "Exception ignored in: <function Pool.__del__ at 0x7f00>",
        |_| Some(Message::Python(Python::Ignored));
    "\", line ", r#"File "([^"]+)", line ([0-9]+), in (<[a-z]+>|[[:word:].]+)"#,
        r#"  File "train.py", line 12, in main"#,
        |found| Some(Message::Python(Python::Frame(found.frame(1, 2, 3)?)));
    "│ /", r"│ (/[^\s:]+):([0-9]+) in (<[a-z]+>|[[:word:]]+)",
        "│ /srv/train.py:12 in main         │",
        |found| Some(Message::Python(Python::Frame(found.frame(1, 2, 3)?)));
    "Error", r"^ ([A-Za-z_][[:word:].]*Error)(?:\([A-Za-z]+\))?(?::(.*))? $",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        |found| Some(exception(found.text(1), found.text(2)));
    "Exception", r"^ ((?:[A-Za-z_][[:word:].]*)?Exception)(?::(.*))? $",
        "Exception: no data",
        |found| Some(exception(found.text(1), found.text(2)));
    "KeyboardInterrupt", r"^ KeyboardInterrupt $",
        "KeyboardInterrupt",
        |found| Some(exception(found.text(0), ""));

    // faulthandler and py-spy
    "Fatal Python error", r"Fatal Python error: (Segmentation fault|Aborted|Bus error|[A-Z][[:word:]\x20]+)",
        "Fatal Python error: Segmentation fault",
        |found| Some(Message::FatalSignal(found.text(1).into()));
    "recent call first", r"(Current thread|Thread) 0x[0-9a-f]+ (?:\[[^\]]*\])? \(most recent call first\)",
        "Current thread 0x00007fb552718f00 (most recent call first):",
        |found| Some(Message::Thread(if found.text(1) == "Thread" { Thread::Other } else { Thread::Crashed }));
    "\", line ", r#"File "([^"]+)", line ([0-9]+)\x20in (<[a-z]+>|[[:word:].]+)"#,
        r#"  File "train.py", line 3 in <module>"#,
        |found| Some(Message::StackFrame(found.frame(1, 2, 3)?));
    "Process ", r"^ Process ([0-9]+): (?:.*--local[-_]rank[=\x20]([0-9]+))?",
        "Process 4242: python train.py --local-rank=2",
        |found| {
            let who = Who { local_rank: found.rank(2), ..Who::pid(found.number(1)?) };
            Some(Message::Subject(vec![who]))
        };
    "Thread ", r#"^ Thread (?:[0-9]+|0x[0-9A-F]+) \((?:idle|active)[a-z+]*\)(: "MainThread")?"#,
        "Thread 4242 (idle): \"MainThread\"",
        |found| Some(Message::Thread(if found.text(1).is_empty() { Thread::Other } else { Thread::Main }));
    ".py:", r"^ (?:\S+\.)?(<[a-z]+>|[[:word:]]+)\x20\(([^()\s]+\.py):([0-9]+)\) $",
        "    all_reduce (torch/distributed/distributed_c10d.py:2806)",
        |found| Some(Message::StackFrame(Frame::guessed_from_short_path(found.text(2), found.number(3)?, found.text(1))));

    // C++
    "terminate called", r"terminate called after throwing an instance of '([^']+)'",
        "terminate called after throwing an instance of 'gloo::EnforceNotMet'",
        |found| Some(Message::Terminated(found.text(1).into()));
    "what():", r"what\(\):(.+)",
        "  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 48 vs 24",
        |found| Some(Message::Thrown(found.text(1).into()));

    // torch's NCCL backend
    "WorkNCCL", r"WorkNCCL \((?:SeqNum=([0-9]+),)? OpType=([[:word:]]+)(?:, NumelIn=([0-9]+), NumelOut=([0-9]+))?",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=BROADCAST, NumelIn=4, NumelOut=4, Timeout(ms)=600000)",
        |found| Some(Own(What::InCall(found.work().into())));
    "timeout: ", r"(?:ollective operation|operation) timeout: (?:WorkNCCL|NCCL operation)",
        "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=1800000)",
        |_| Some(Own(What::TimedOut));
    "[TC][", r"Operation timed out after|Aborting process on rank [0-9]+ due to timeout",
        "[TC][rank=1][name=0] Operation timed out after 600000 ms",
        |_| Some(Own(What::TimedOut));
    "[TC][", r"(?:Aborting process on rank [0-9]+ due to error|NCCL Last Error).*",
        "[TC][rank=1][name=0] Aborting process on rank 1 due to error - timeout watchdog detected operation error",
        |found| Some(Own(found.backend_error(0)));
    "[TC][", r"CUDA error during (?:start|end) event query.*",
        "[TC][rank=2][name=0] CUDA error during end event query: an illegal memory access was encountered (700)",
        |found| Some(Own(found.backend_error(0)));
    "ast enqueued", r"last enqueued (?:NCCL)? work: (-?[0-9]+), last completed (?:NCCL)? work: (-?[0-9]+)",
        "[PG 0 Rank 1] Timeout at NCCL work: 31, last enqueued NCCL work: 58, last completed NCCL work: 30.",
        |found| Some(Own(found.counters(true)));
    "ast enqueued", r"Last enqueued NCCL work: (-?[0-9]+), last completed NCCL work: (-?[0-9]+)",
        "[PG 0 Rank 1] Received a dump signal. Last enqueued NCCL work: 9, last completed NCCL work: 8.",
        |found| Some(Own(found.counters(false)));
    "Received a", r"Received a (?:global)? (?:dump signal|timeout)[a-z\x20]*? from (?:rank ([0-9]+)|(this) local rank)?",
        "[PG 0 Rank 1] Received a dump signal due to a collective timeout from  rank 3 and we will",
        |found| match found.text(2) {
            "this" => Some(Own(What::SignalledDump)),
            _ => of(Who { rank: found.rank(1), ..Who::default() }, What::SignalledDump),
        };
    "with exception", r"watchdog thread terminated with exception:(.+)",
        "[Rank 3] NCCL watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered",
        |found| Some(Own(found.backend_error(1)));
    "async exception", r"raised the following async exception:(.+)",
        "[Rank 0] Collective WorkNCCL(SeqNum=1, OpType=SEND) raised the following async exception: NCCL error: remote process exited",
        |found| Some(Own(found.backend_error(1)));
    "watchdog got", r"ProcessGroupNCCL's watchdog got stuck for [0-9]+ seconds",
        "[PG 0 Rank 25] ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress",
        |found| Some(Own(found.backend_error(0)));
    "failed collective", r"Stack trace of the failed collective:",
        "[E611 13:02:58.319 ProcessGroupNCCL.cpp:664] Stack trace of the failed collective: ",
        |_| Some(Message::CallStackBegins);
    ".py:", r"#[0-9]+ (\S+) from (.+):([0-9]+) $",
        "#2 gather_scores from /srv/metrics.py:33",
        |found| Some(Message::CallFrame(found.frame(2, 3, 1)?));
    "global rank: ", r"size: ([0-9]+), global rank",
        "[PG 0 Rank 0] ProcessGroupNCCL initialization options: size: 2, global rank: 0",
        |found| Some(Own(What::WorldSize(found.size(1)?)));

    // torch's desync report, debug wrapper, monitored barrier and store
    "but didn't", r"\[([0-9,\x20]+)\] finished collective #([0-9]+), but didn't join",
        "\t     [2, 3] finished collective #11, but didn't join collective #12 (count from 1)",
        |found| {
            let (enqueued, completed) = (found.number(2)?, found.number(2));
            of_members(None, found.ranks(1), &What::Counters { enqueued, completed, of_timeout: false })
        };
    "but didn't", r"\[([0-9,\x20]+)\] joined but didn't finish collective #([0-9]+)",
        "\t   - [0, 1] joined but didn't finish collective #11 (count from 1)",
        |found| {
            let call = Call { seq: found.number(2), signature: Signature::default(), was_compared: false };
            of_members(None, found.ranks(1), &What::InCall(call.into()))
        };
    "lagging ranks", r"ranks \[([0-9,\x20]+)\] are the lagging ranks",
        "\t - To our best knowledge, ranks [2, 3] are the lagging ranks that caused this timeout.",
        |found| of_members(None, found.ranks(1), &What::Missed(Witness::DesyncReport));
    " started ", r"#([0-9]+) started ranks:",
        "\t   #11 started ranks:",
        |found| Some(Message::StartedCollective(found.number(1)?));
    " started ", r"\[([0-9,\x20]+)\] started ([A-Z_]+)",
        "\t     [0, 1] started ALLREDUCE",
        |found| Some(Message::StartedBy(found.ranks(1), Op::parse(found.text(2))));
    "CollectiveFingerPrint", r"Rank ([0-9]+) is running (?:inconsistent)? collective: CollectiveFingerPrint\((?:SequenceNumber=([0-9]+),?)? OpType=([[:word:]]+)(?:, TensorShape=\[([0-9,\x20]*)\], TensorDtypes=([[:word:]]+))?",
        "Rank 1 is running collective: CollectiveFingerPrint(SequenceNumber=6OpType=BARRIER)",
        |found| of_members(None, vec![found.rank(1)?], &What::InCall(found.fingerprint().into()));
    "monitoredBarrier", r"(?:\[Rank ([0-9]+)\]:)? Ranks? ([0-9,\x20]+) failed to pass monitoredBarrier",
        "RuntimeError: [Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 5000 ms",
        |found| of_members(found.rank(1), found.ranks(2), &What::Missed(Witness::MonitoredBarrier));
    "monitoredBarrier", r"ProcessGroupGloo.cpp:[0-9]+\] ((?:Rank ([0-9]+) successfully reached|\[Rank ([0-9]+)\]: Ranks? [0-9,\x20]+ failed to pass) monitoredBarrier.*)",
        "[E ProcessGroupGloo.cpp:138] Rank 3 successfully reached monitoredBarrier, but received errors while waiting",
        |found| of(Who { group_rank: found.rank(2).or(found.rank(3)), ..Who::default() }, found.backend_error(1));
    "for rank ", r"which did not receive grad for rank ([0-9]+)",
        "Parameter indices which did not receive grad for rank 3: 444 445",
        |found| Some(Message::RaisedOn(found.rank(1)?));
    "in this process", r"\[([0-9]+)\]: params\[[0-9]+\] in this process",
        "RuntimeError: [2]: params[2] in this process with sizes [3, 8] appears not to match",
        |found| Some(Message::RaisedOn(found.rank(1)?));
    "ncclUniqueId", r"\[([0-9]+)\] is setting up NCCL communicator and retr[ie]+ving ncclUniqueId from \[0\] via c10d key-value store by key '[0-9]+'.*(?:Socket Timeout|wait timeout)",
        "[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
        |found| of_members(found.rank(1), vec![0], &What::Missed(Witness::Store));

    // The size of the world, as frameworks and programs print it
    "world_size", r"\b(?:dist_|global_)?world_sizes?['\x22]? [=:] \[?([0-9]+)",
        "[INFO] [launch.py:164:main] dist_world_size=4",
        |found| of_job(What::WorldSize(found.size(1)?));
    "WORLD_SIZE", r"\bWORLD_SIZE['\x22]? [=:] ['\x22]?([0-9]+)",
        "RANK=0 WORLD_SIZE=8",
        |found| of_job(What::WorldSize(found.size(1)?));
    "world size", r"\bworld size[=:]? ([0-9]+)",
        "using world size: 8, data-parallel size: 4",
        |found| of_job(What::WorldSize(found.size(1)?));
    "GLOBAL_RANK", r"GLOBAL_RANK: [0-9]+, MEMBER: [0-9]+/([0-9]+)",
        "Initializing distributed: GLOBAL_RANK: 1, MEMBER: 2/4",
        |found| of_job(What::WorldSize(found.size(1)?));

    // torchrun
    "exitcode", r"failed \(exitcode: (-?[0-9]+)\) local_rank: ([0-9]+) \(pid: ([0-9]+)",
        "E0902 15:10:49.013 81 api.py:874] failed (exitcode: -9) local_rank: 1 (pid: 4242) of binary: python",
        |found| of(Who::local(found.rank(2)?).with_pid(found.number(3)?), found.return_code(1)?);
    "closing signal", r"Sending process ([0-9]+) closing signal",
        "W0902 15:10:49.013 81 api.py:900] Sending process 4241 closing signal SIGTERM",
        |found| of(Who::pid(found.number(1)?), What::ToldToStop);
    "death signal", r"Received (?:Signals\.)?([[:word:]]+) death signal",
        "Received Signals.SIGHUP death signal, shutting down workers",
        |found| of_job(What::Cancelled(Cancellation::Signal(found.signal(1)?)));
    "got signal", r"SignalException: Process [0-9]+ got signal: ([0-9]+)",
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 4200 got signal: 15",
        |found| of_job(What::Cancelled(Cancellation::Signal(found.signal(1)?)));
    "worker group", r"will restart worker group",
        "[default] Worker group FAILED. 2/3 attempts left; will restart worker group",
        |_| of_job(What::Restarted);
    "worker group", r"worker group successfully finished",
        "[default] worker group successfully finished. Waiting 300 seconds for other agents to finish.",
        |_| of_job(What::Succeeded);
    "OMP_NUM_THREADS env", r"Setting OMP_NUM_THREADS environment variable for each process",
        "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default",
        |_| of_job(What::LauncherRan);
    "host ", r"^ host : (\S+) $",
        "  host      : node2",
        |found| Some(Message::Summary(Summary::Host(found.text(1).into())));
    "(local_rank", r"rank : ([0-9]+) \(local_rank: ([0-9]+)\)",
        "  rank      : 3 (local_rank: 1)",
        |found| Some(Message::Summary(Summary::Rank(found.rank(1)?, found.rank(2)?)));
    "exitcode", r"exitcode : (-?[0-9]+) \(pid: ([0-9]+)\)",
        "  exitcode  : -15 (pid: 4241)  (SIGTERM)",
        |found| Some(Message::Summary(Summary::Exit(Exit::from_return_code(found.number(1)?), found.number(2)?)));
    "Traceback (most", r"traceback : Traceback",
        "  traceback : Traceback (most recent call last):",
        |_| Some(Message::Summary(Summary::HasTraceback));

    // torch.multiprocessing.spawn, Lightning, DeepSpeed and the old torch.distributed.launch
    "terminated with", r"-- Process ([0-9]+) terminated with the following error",
        "-- Process 1 terminated with the following error:",
        |found| Some(Message::Subject(vec![Who::local(found.rank(1)?)]));
    "terminated with", r"process ([0-9]+) terminated with signal ([[:word:]]+)",
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
        |found| of(Who::local(found.rank(1)?), What::Exited(Exit::Signal(found.signal(2)?)));
    "terminated with", r"process ([0-9]+) terminated with exit code ([0-9]+)",
        "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with exit code 3",
        |found| of(Who::local(found.rank(1)?), found.return_code(2)?);
    "via signal", r"Terminating process ([0-9]+) via signal",
        "Terminating process 4241 via signal SIGTERM",
        |found| of(Who::pid(found.number(1)?), What::ToldToStop);
    "terminated with", r"\[rank: ([0-9]+)\] Child process with PID ([0-9]+) terminated with code (-?[0-9]+)",
        "[rank: 1] Child process with PID 4242 terminated with code -9. Forcefully terminating all",
        |found| of(Who::local(found.rank(1)?).with_pid(found.number(2)?), found.return_code(3)?);
    "spawned with", r"process ([0-9]+) spawned with command:.*--local_rank=([0-9]+)",
        "[launch.py:245:main] process 4242 spawned with command: ['python', '-u', 'train.py', '--local_rank=1']",
        |found| of(Who::local(found.rank(2)?).with_pid(found.number(1)?), What::LauncherRan);
    "node_rank=", r"num_local_procs=([0-9]+), node_rank=([0-9]+)",
        "[launch.py:152:main] nnodes=2, num_local_procs=8, node_rank=1",
        |found| Some(Message::FirstRank(found.size(1)?.checked_mul(found.rank(2)?)?));
    // These two print the command that was started last, whichever rank failed.
    "return code", r"exits with return code = (-?[0-9]+)",
        "[launch.py:259:sigkill_handler] ['python', 'train.py', '--local_rank=7'] exits with return code = -9",
        |found| of_job(found.return_code(1)?);
    "CalledProcessError", r"died with <Signals\.[A-Z]+: ([0-9]+)>|returned non-zero exit status ([0-9]+)",
        "subprocess.CalledProcessError: Command '['python', 'train.py']' died with <Signals.SIGKILL: 9>.",
        |found| of_job(What::Exited(found.signal(1).map(Exit::Signal).or(found.number(2).map(Exit::Status))?));
    "exits successfully", r"Process [0-9]+ exits successfully",
        "[launch.py:351:main] Process 770 exits successfully.",
        |_| of_job(What::Succeeded);

    "ranks-filter", r"--local-ranks-filter",
        "+ torchrun --nproc_per_node=4 --local-ranks-filter 0 --tee 3 train.py",
        |_| of_job(What::LinesOmitted);

    // A shell, about the command that it ran
    ": line ", r": line [0-9]+: ([0-9]+) (Segmentation fault|Aborted|Killed|Bus error|Illegal instruction)",
        "run.sh: line 7: 4242 Segmentation fault      (core dumped) python train.py",
        |found| of(Who::pid(found.number(1)?), What::Exited(Exit::Signal(found.signal(2)?)));

    // Slurm
    "srun: ", r"srun: error: (\S+): tasks? ([0-9,-]+): (?:Exited with exit code ([0-9]+)|([A-Z][A-Za-z\x20]+))",
        "srun: error: node2: tasks 0-2,5: Segmentation fault (core dumped)",
        |found| {
            let exit = match found.text(4) {
                "" => Exit::Status(found.number(3)?),
                "Out Of Memory" => Exit::OutOfMemory,
                _ => Exit::Signal(found.signal(4)?),
            };
            Some(About(tasks(found.ranks(2), found.text(1)), What::Exited(exit)))
        };
    "srun: ", r"srun: error: Node failure on (\S+)",
        "srun: error: Node failure on node2",
        |found| of(Who::default().on(found.text(1)), What::HostLost);
    "kill event", r"Detected [0-9]+ oom[-_]kill event",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=123.0. Some of the step tasks have been OOM Killed.",
        |_| of_job(What::Exited(Exit::OutOfMemory));
    // The host in this line is the one that reports, not one that failed.
    "CANCELLED AT", r"(?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(?: DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE))?",
        "slurmstepd: error: *** JOB 123 ON node1 CANCELLED AT 2026-06-22T17:02:09 DUE TO TIME LIMIT ***",
        |found| of_job(What::Cancelled(match found.text(1) {
            "TIME LIMIT" => Cancellation::TimeLimit,
            "PREEMPTION" => Cancellation::Preempted,
            "NODE FAILURE" => Cancellation::NodeFailure,
            _ => Cancellation::ByScheduler,
        }));

    // MPI
    "noticed that", r"noticed that process rank ([0-9]+) with PID (\S+) on node (\S+) exited on signal ([0-9]+)",
        "mpirun noticed that process rank 3 with PID 0 on node node2 exited on signal 9 (Killed).",
        |found| {
            let who = Who::rank(found.rank(1)?).with_pid(found.number(2).unwrap_or(0)).on(found.text(3));
            of(who, What::Exited(Exit::Signal(found.signal(4)?)))
        };
    "Process ", r"Process name: \[.*,([0-9]+)\]",
        "  Process name: [[41234,1],3]",
        |found| of(Who::rank(found.rank(1)?), What::Exited(Exit::Status(1)));
    "BAD TERMINATION", r"BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        |_| of_job(What::Exited(Exit::Status(1)));

    // Ray and Kubernetes
    "world_rank=", r"ip=([0-9.]+), pid=([0-9]+)\) world_rank=([0-9]+)",
        "(TorchTrainer pid=4100) - (ip=10.0.0.2, pid=4242) world_rank=3, local_rank=1, node_rank=1",
        |found| of(Who::rank(found.rank(3)?).with_pid(found.number(2)?).on(found.text(1)), What::Exists);
    "worker group", r"training worker group of size ([0-9]+)",
        "(TrainController pid=4100) Started training worker group of size 4: ",
        |found| of_job(What::WorldSize(found.size(1)?));
    "across cluster", r"\[repeated [0-9]+x across cluster\]",
        "(RayTrainWorker pid=4242) Setting up process group [repeated 7x across cluster]",
        |_| of_job(What::LinesOmitted);
    "Worker PID", r"Worker IP address: (\S+) Worker port: [0-9]+ Worker PID: ([0-9]+) Worker exit type: SYSTEM_ERROR(.*Traceback \(most)?",
        "Worker IP address: 10.0.0.2 Worker port: 10015 Worker PID: 4242 Worker exit type: SYSTEM_ERROR",
        |found| {
            let who = Who::pid(found.number(2)?).on(found.text(1));
            match found.text(3) {
                "" => of(who, What::Exited(Exit::Vanished)),
                _ => Some(Message::Subject(vec![who])),
            }
        };
    "Memory on the node", r"Memory on the node \(IP: ([0-9.]+),.*? pid=([0-9]+), memory used",
        "Memory on the node (IP: 10.0.0.2, ID: 4c) where the task (actor ID: 1f, pid=4242, memory used=23.49GB) was running",
        |found| of(Who::pid(found.number(2)?).on(found.text(1)), What::Exited(Exit::OutOfMemory));
    "Error Snippet", r"\[Rank ([0-9,]+) Error Snippet\]",
        "[Rank 0,2,3 Error Snippet]:",
        |found| Some(Message::Subject(found.ranks(1).into_iter().map(Who::rank).collect()));
    "OOMKilled", r"OOMKilled",
        "      Reason:       OOMKilled",
        |_| of_job(What::Exited(Exit::OutOfMemory));

    // NCCL itself. Only errors that a dead peer does not explain count against the network.
    " nranks ", r"comm 0x[0-9a-f]+ rank ([0-9]+) nranks ([0-9]+)",
        "node2:4242:4300 [3] NCCL INFO comm 0x55d0 rank 3 nranks 8 cudaDev 3 busId 1000 - Init COMPLETE",
        |found| Some(Own(What::InCommunicator { rank: found.rank(1)?, size: found.size(2)? }));
    ": Using ", r"NCCL INFO .*[[:word:]]:([0-9]+\.[0-9.]+)<0>",
        "node2:4242:4300 [3] NCCL INFO Bootstrap : Using eth0:10.0.0.2<0>",
        |found| Some(Own(What::Address(found.text(1).into())));
    "Got completion", r"NET/IB[/A-Z]* : Got completion (?:from peer ([^<\s]+)\S*)? with (?:error|status=)(?: |[A-Z_]+\()(?:[1-46-9]|1[0-9])\b.*",
        "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<4312> with status=12 opcode=0 len=0 vendor err 129 (Recv)",
        |found| Some(Own(found.network_error(1, Transfer)));
    "NET/IB", r"NET/IB : .*(?:async fatal event:|event : port error|event: port error).*",
        "NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error",
        |found| Some(Own(found.network_error(1, Link)));
    "onnect to ", r"[[:word:]]+ : [Cc]onnect to ([^<\s]+)<[0-9]+> (?:failed|.*exceeded error retry count).*",
        "NCCL WARN socketStartConnect: Connect to 10.0.0.2<4312> failed : No route to host",
        |found| {
            let causes = ["No route to host", "Network is unreachable", "Connection timed out"];
            let is_of_network = causes.iter().any(|cause| found.text(0).contains(cause));
            is_of_network.then(|| Own(found.network_error(1, SetUp)))
        };
    "interface found", r"(?:Bootstrap|NET/Socket) : no (?:socket)? interface found",
        "NCCL WARN Bootstrap : no socket interface found",
        |found| Some(Own(found.network_error(1, SetUp)));
    "NCCL WARN", r"NCCL WARN (Cuda failure.*(?:out of memory|uncorrectable|illegal).*|Duplicate GPU detected.*|Multiple Ranks are using the same GPU.*|Error.*(?:shared memory segment|/dev/shm).*)",
        "node2:4242:4300 [3] alloc.h:124 NCCL WARN Cuda failure 2 'out of memory'",
        |found| Some(Own(found.backend_error(1)));

    // ncclras
    "RUNNING", r"^ 0\x20+1\x20+[0-9]+\x20+\S+\x20+([0-9]+)\x20+[0-9]+\x20+RUNNING",
        "    0         1         2       7-8        16        16   RUNNING  INCOMPLETE",
        |found| Some(Message::Ncclras(Part::World(found.size(1)?)));
    "considered dead", r"job process(?: is|es are) considered dead",
        "  1 job process is considered dead (unreachable via the RAS network)",
        |_| Some(Message::Ncclras(Part::Dead));
    "communicator data", r"Missing communicator data from [0-9]+ job process",
        "  Missing communicator data from 1 job process",
        |_| Some(Message::Ncclras(Part::Silent));
    "Process ", r"^ Process ([0-9]+) on node (\S+) managing",
        "  Process 4242 on node 10.0.0.2 managing GPU 3",
        |found| Some(Message::Ncclras(Part::Process(Who::pid(found.number(1)?).on(found.text(2)))));
    ") INCOMPLETE", r"^ #([0-9]+-[0-9]+) \([0-9a-f]+\) INCOMPLETE",
        "#0-0 (27a079b828ff1a75) INCOMPLETE",
        |found| Some(Message::Ncclras(Part::Communicator { is_largest: found.text(1) == "0-0" }));
    ") MISMATCH", r"^ #([0-9]+-[0-9]+) \([0-9a-f]+\) MISMATCH",
        "#0-0 (27a079b828ff1a75) MISMATCH",
        |found| Some(Message::Ncclras(Part::Communicator { is_largest: found.text(1) == "0-0" }));
    "missing rank", r"The missing ranks?: ([0-9,]+)",
        "  The missing ranks: 3,5",
        |found| Some(Message::Ncclras(Part::MissingRanks(found.ranks(1))));
    "ranks have different", r"Communicator ranks have different",
        "  Communicator ranks have different AllReduce operation counts",
        |_| Some(Message::Ncclras(Part::Counts));
    "launched ", r"^ (?:[0-9]+ ranks have|Rank [0-9]+ has) (?:launched up to operation ([0-9]+)|not launched any)",
        "  6 ranks have launched up to operation 6650",
        |found| Some(Message::Ncclras(Part::Launched(found.number(1).unwrap_or(0))));
    "managed by", r"(?:Rank ([0-9]+)).*-- GPU.* managed by process ([0-9]+) on node (\S+)",
        "  Rank 2 -- GPU 2 managed by process 4242 on node 10.0.0.2",
        |found| {
            let who = Who::pid(found.number(2)?).on(found.text(3));
            Some(Message::Ncclras(Part::Member(found.rank(1)?, who)))
        };
};
