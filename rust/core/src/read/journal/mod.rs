//! tracediff's own journal: its header, laps and frames.

mod completion;
mod definitions;
mod pauses;
mod replay;
mod stop;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use super::{Depth, Format, Parsed, unpack};
use crate::journal::{HEADER_LEN, LAP_LEN, MAGIC, VERSION, checksum};
use crate::model::{FileProblem, Identity, Trace};
use replay::{LatestEvents, Replay};

pub const FORMAT: Format = Format {
    recognises,
    read,
    max_bytes: MAX_BYTES,
};
const MAX_BYTES: u64 = 2 << 30;

fn recognises(head: &[u8]) -> bool {
    head.len() >= 2 && (head.starts_with(MAGIC) || MAGIC.starts_with(head))
}

/// The size of a half.
fn parse_header(bytes: &[u8]) -> Result<u64, FileProblem> {
    let header: &[u8; HEADER_LEN] = bytes
        .first_chunk()
        .ok_or(FileProblem::CutBeforeFirstRecord)?;
    let version = u32::from_le_bytes([header[8], header[9], header[10], header[11]]);
    if !(1..=VERSION).contains(&version) {
        return Err(FileProblem::NewerJournal {
            found: version,
            known: VERSION,
        });
    }
    Ok(lap_number(&header[12..]))
}

fn lap_number(bytes: &[u8]) -> u64 {
    bytes
        .first_chunk()
        .map_or(0, |number| u64::from_le_bytes(*number))
}

/// Replays whole frames. Returns how many bytes they took, and whether the end marker follows them.
fn replay_frames<'a>(
    bytes: &'a [u8],
    lap: u64,
    mut replay: impl FnMut(&'a [u8]) -> Option<()>,
) -> (usize, bool) {
    let mut rest = bytes;
    while let Ok((length, body)) = postcard::take_from_bytes::<usize>(rest) {
        let Some((payload, tail)) = body.split_at_checked(length).filter(|_| length > 0) else {
            break;
        };
        // A fuzzer would never get past the checksum.
        let is_sound = |(sum, _): &(&[u8; 4], _)| cfg!(fuzzing) || **sum == checksum(lap, payload);
        let Some((_, tail)) = tail.split_first_chunk().filter(is_sound) else {
            break;
        };
        if replay(payload).is_none() {
            break;
        }
        rest = tail;
    }
    (bytes.len() - rest.len(), rest.first() == Some(&0))
}

fn read(input: &mut dyn Read, depth: Depth) -> Parsed {
    let mut bytes = Vec::new();
    unpack::read_all(input, MAX_BYTES, &mut bytes)?;
    let half = parse_header(&bytes)?;
    let body = &bytes[HEADER_LEN..];
    let halves = body.split_at((half as usize).min(body.len()));
    let mut laps = [halves.0, halves.1]
        .map(|half| (lap_number(half), half.get(LAP_LEN..).unwrap_or_default()));
    laps.sort_by_key(|&(lap, _)| lap);
    let mut latest = LatestEvents::new(Replay::new(depth));
    let mut whole = false;
    for (lap, frames) in laps.into_iter().filter(|&(lap, _)| lap > 0) {
        if !whole {
            // The first lap, or one that follows a damaged lap and so has to stand alone.
            let mut replay = Replay::new(depth);
            replay.trace.limits.lacks_start = lap > 1;
            latest = LatestEvents::new(replay);
        }
        whole = replay_frames(frames, lap, |payload| latest.frame(payload)).1;
    }
    let mut trace = latest
        .finish()
        .finish(whole)
        .ok_or(FileProblem::CutBeforeFirstRecord)?;
    if trace.limits.cut {
        let trained = trace.log.as_ref().is_some_and(|log| !log.marks.is_empty());
        if trace.rank.is_none() && trace.launch.is_none() && !trained {
            return Err(FileProblem::CutBeforeRank);
        }
        let problem = if whole {
            FileProblem::RecordingFailed
        } else {
            FileProblem::JournalDamaged
        };
        trace.gaps.push(problem.into());
    }
    Ok(vec![trace])
}

/// Follows a journal that is being written, reading each byte once. It holds at most the current lap.
pub struct Tail {
    path: PathBuf,
    lap: u64,
    offset: u64,
    /// That of the last frame, which may be replaced by a longer one after its writer was stopped.
    checksum: Vec<u8>,
    replay: Replay,
    pub bytes_read: u64,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            lap: 0,
            offset: 0,
            checksum: Vec::new(),
            replay: Replay::new(Depth::Verdict),
            bytes_read: 0,
        }
    }

    pub fn poll(&mut self) -> io::Result<()> {
        const CHUNK: u64 = 4 << 10;
        let mut file = File::open(&self.path)?;
        let mut read_at = |start: u64, length: u64| -> io::Result<Vec<u8>> {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(start))?;
            (&file).take(length).read_to_end(&mut bytes)?;
            self.bytes_read += bytes.len() as u64;
            Ok(bytes)
        };
        let half = parse_header(&read_at(0, HEADER_LEN as u64)?)
            .map_err(io::Error::other)?
            .min(MAX_BYTES);
        let known = self.checksum.len() as u64;
        if read_at(self.offset - known, known)? != self.checksum {
            self.lap = 0;
        }
        for start in [HEADER_LEN as u64, HEADER_LEN as u64 + half] {
            let lap = lap_number(&read_at(start, LAP_LEN as u64)?);
            if lap > self.lap {
                (self.lap, self.offset, self.replay) =
                    (lap, start + LAP_LEN as u64, Replay::new(Depth::Verdict));
                self.replay.trace.limits.lacks_start = lap > 1;
                self.checksum.clear();
            }
        }
        // After the first lap old bytes follow the new ones, so read only as far as frames keep
        // coming.
        let mut length = CHUNK;
        while self.lap > 0 {
            let bytes = read_at(self.offset, length)?;
            let (used, at_end) = replay_frames(&bytes, self.lap, |payload| {
                if self.replay.is_over_budget() {
                    self.replay.forget_events();
                }
                self.replay.frame(payload)
            });
            self.offset += used as u64;
            if let Some(checksum) = bytes[..used].last_chunk::<4>() {
                self.checksum = checksum.into();
            }
            if at_end || (bytes.len() as u64) < length || (used == 0 && length >= half) {
                break;
            }
            length = if used == 0 {
                length * 4
            } else {
                (length * 2).min(1 << 20)
            };
        }
        Ok(())
    }

    /// Changes whenever the process has made a call or a mark.
    pub fn progress(&self) -> u64 {
        self.replay.latest_progress
    }

    /// Changes whenever anything has been written.
    pub fn position(&self) -> u64 {
        self.lap.wrapping_add(self.offset)
    }

    /// `None` for `tracediff run` itself, and until the journal says.
    pub fn identity(&self) -> Option<&Identity> {
        let trace = &self.replay.trace;
        (trace.launch.is_none() && trace.identity.pid != 0).then_some(&trace.identity)
    }

    pub fn trace(&self) -> Option<Trace> {
        let mut trace = self.replay.clone().finish(true)?;
        trace.files = vec![self.path.to_string_lossy().into_owned()];
        Some(trace)
    }
}
