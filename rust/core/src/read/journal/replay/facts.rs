//! Applies the facts of a journal: what a process or `tracediff run` says of itself.

use super::Replay;
use crate::journal::wire::facts::Fact;
use crate::model::{Ending, Kill, Launch, Loss, SIGINT, Stall, Timeout, plausible_rank};
use crate::read::journal::completion::Shown;

impl Replay {
    #[expect(
        clippy::too_many_lines,
        reason = "it has one short arm for each kind of fact"
    )]
    pub(super) fn fact(&mut self, at: u64, fact: Fact) -> Option<()> {
        self.latest = self.latest.max(at);
        let time = self.time(at);
        match fact {
            Fact::Process {
                identity,
                started_ns,
            } => {
                (self.trace.identity, self.started) = (identity.into(), Some(started_ns));
            }
            Fact::Joined {
                rank,
                world_size,
                rendezvous,
            } => {
                let (rank, highest) = (
                    plausible_rank(rank)?,
                    plausible_rank(world_size.checked_sub(1)?)?,
                );
                (self.trace.rank, self.trace.world_size) = (Some(rank), Some(highest + 1));
                self.trace.identity.rendezvous = rendezvous;
            }
            Fact::Setup { values } => self.setup.extend(values),
            Fact::Checksums(checksums) => self.checksums(checksums),
            Fact::Fingerprints(round) => self.fingerprints(round),
            Fact::NotFinite(found) => self.not_finite(found),
            Fact::DeclaredEqual(declaration) => self.hashed_declaration(&declaration),
            Fact::Check(check) => self.check(check),
            Fact::Loss {
                step,
                backward,
                size,
            } => self.log.numbers.losses.push(Loss {
                step,
                backward,
                size,
            }),
            Fact::Replicated(declaration) => self.declaration(&declaration),
            Fact::Loader { pass_id, at } => {
                let made_at = self.place(Some(at));
                self.pass(pass_id, |pass| pass.made_at = made_at);
            }
            Fact::Layout(layout) => self.layout(layout),
            Fact::Shuffle(shuffle) => self.shuffle(&shuffle),
            Fact::Batch { pass_id, hash } => {
                self.pass(pass_id, |pass| pass.first_batches.push(hash));
            }
            Fact::Exited { .. } if self.lost_peers => self.end(at, Ending::TimedOut),
            Fact::Exited { failed } => self.end(at, Ending::Exited { failed }),
            Fact::TimedOut {
                group,
                seconds,
                seconds_ago,
            } => {
                let (group, ago) = (*self.groups.get(&group)?, (seconds_ago * 1e9) as i64);
                let at = time.saturating_sub(ago.max(1));
                self.log
                    .timeout
                    .get_or_insert(Timeout { group, seconds, at });
            }
            Fact::GraphReplays(replays) => {
                let own = |(group, seq)| Some((*self.groups.get(&group)?, seq));
                self.completions(Shown::Replays {
                    finished: replays.finished.into_iter().filter_map(own).collect(),
                    unfinished: replays.unfinished.into_iter().filter_map(own).collect(),
                });
            }
            Fact::WaitsForDevice => self.waits_for_device = true,
            Fact::Launch { request } => self.launch().request = request.into(),
            Fact::Stall {
                seconds,
                live_pids,
                lagging_pids,
            } => self.launch().stalls.push(Stall {
                seconds,
                live_pids,
                lagging_pids,
                at: time,
                ended_at: None,
            }),
            Fact::Resumed { seconds } => {
                if let Some(stall) = self.launch().stalls.last_mut() {
                    (stall.seconds, stall.ended_at) = (seconds, Some(time));
                }
            }
            Fact::Killing => self.launch().killed_at = Some(time),
            Fact::Memory { resident_bytes } => self.log.resident_bytes = Some(resident_bytes),
            Fact::Node {
                job,
                clock_offset_ns,
            } => {
                let launch = self.launch();
                (launch.job, launch.clock_offset) = (job, clock_offset_ns);
            }
            Fact::NodeLost { launch, host } => self.launch().lost_nodes.push((launch, host)),
            Fact::ProcessKilled { host, pid, signal } => {
                self.launch().kills.push(Kill { host, pid, signal });
            }
            Fact::Interrupted { signal } => {
                self.launch().by_keyboard = signal == SIGINT;
                self.launch().interrupted_at.get_or_insert(time);
                self.launch().signalled_at = Some(time);
            }
            Fact::FailureCaught { pid } => self.launch().caught_pids.push(pid),
            Fact::Survived => self.launch().interrupted_at = None,
            Fact::JobEnded { status } => self.launch().job_status = Some(status),
            Fact::Unknown => {}
        }
        Some(())
    }

    fn launch(&mut self) -> &mut Launch {
        let id = &self.trace.identity.launch;
        self.trace.launch.get_or_insert_with(|| {
            Box::new(Launch {
                id: id.clone(),
                ..Launch::default()
            })
        })
    }
}
