//! Opens compressed files and archives, in memory and within limits, and hands what is inside to
//! its format.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::path::Path;
use std::rc::Rc;

use bzip2::read::MultiBzDecoder;
use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;
use liblzma::read::XzDecoder;
use liblzma::stream::CONCATENATED;

use super::{Depth, FORMATS, Progress, ReadResult, StreamPool, log, steps};
use crate::model::{FileProblem, Gap};

pub const HEAD: usize = 64 << 10;
/// Layers of compression and archives around one file.
const MAX_NESTING: u32 = 8;
/// Past `FREE_EXPANSION` bytes, unpacked data may be this many times the bytes read from disk.
const MAX_RATIO: u64 = 300;
const FREE_EXPANSION: u64 = 128 << 20;
/// A zip needs random access, so one inside another layer is held in memory.
const MAX_INNER_ZIP: u64 = 256 << 20;

/// `xz -9` needs 65 MB to be read.
const MAX_XZ_MEMORY: u64 = 256 << 20;

/// Reads all of a file that has to be in memory whole. A stream that ends early gives what it had.
pub fn read_all(input: &mut dyn Read, limit: u64, bytes: &mut Vec<u8>) -> Result<(), FileProblem> {
    match input.take(limit + 1).read_to_end(bytes) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
        _ if bytes.len() as u64 > limit => Err(FileProblem::TooLarge {
            megabytes: limit >> 20,
        }),
        _ => Ok(()),
    }
}

#[derive(Default)]
struct ByteCounts {
    from_disk: Cell<u64>,
    unpacked: Cell<u64>,
}

/// Counts what passes, and fails once the file has expanded too far or the user has interrupted.
struct Metered<'a, R> {
    inner: R,
    on_disk: bool,
    counts: Rc<ByteCounts>,
    progress: &'a Progress,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ByteCounts {
            from_disk,
            unpacked,
        } = &*self.counts;
        if self.progress.is_cancelled() {
            return Err(io::Error::other("interrupted"));
        }
        if unpacked.get() > FREE_EXPANSION + MAX_RATIO * from_disk.get() {
            return Err(io::Error::other(FileProblem::ExpandsTooFar(MAX_RATIO)));
        }
        let count = self.inner.read(buffer)?;
        let counter = if self.on_disk { from_disk } else { unpacked };
        counter.set(counter.get() + count as u64);
        Ok(count)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, position: io::SeekFrom) -> io::Result<u64> {
        self.inner.seek(position)
    }
}

/// The reading of one file on disk, with all that is packed in it.
pub struct Reading<'a> {
    pub result: ReadResult,
    depth: Depth,
    progress: &'a Progress,
    pool: &'a StreamPool,
    counts: Rc<ByteCounts>,
    /// That of the file or the member that is about to be read, where it is known beforehand.
    next_size: Option<u64>,
}

impl<'a> Reading<'a> {
    pub fn new(depth: Depth, progress: &'a Progress, pool: &'a StreamPool) -> Self {
        Self {
            result: ReadResult::default(),
            depth,
            progress,
            pool,
            counts: Rc::default(),
            next_size: None,
        }
    }

    fn metered<R>(&self, inner: R, on_disk: bool) -> Metered<'a, R> {
        Metered {
            inner,
            on_disk,
            counts: self.counts.clone(),
            progress: self.progress,
        }
    }

    pub fn file(&mut self, path: &Path, name: &str) {
        let outcome = File::open(path).and_then(|mut file| {
            self.next_size = Some(file.metadata()?.len());
            let mut magic = Vec::new();
            (&file).take(4).read_to_end(&mut magic)?;
            // A zip is read from its end, which a pipe does not allow.
            if is_zip(&magic) && file.rewind().is_ok() {
                self.zip(name, self.metered(file, true), 0)
            } else {
                self.unpack(
                    name,
                    &mut self.metered(magic.as_slice().chain(file), true),
                    0,
                )
            }
        });
        self.note(name, outcome);
    }

    pub fn stream(&mut self, name: &str, input: impl Read) {
        self.contents(name, &mut self.metered(input, true), 0);
    }

    pub fn contents(&mut self, name: &str, input: &mut dyn Read, nesting: u32) {
        let outcome = self.unpack(name, input, nesting);
        self.note(name, outcome);
    }

    fn note(&mut self, name: &str, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.result.problems.push(Gap {
                file: name.to_owned(),
                problem: error.into(),
            });
        }
    }

    fn unpack(&mut self, name: &str, input: &mut dyn Read, nesting: u32) -> io::Result<()> {
        if nesting > MAX_NESTING {
            return Err(io::Error::other(FileProblem::PackedTooDeep(MAX_NESTING)));
        }
        let size = self.next_size.take();
        let mut head = Vec::with_capacity(HEAD);
        let head_read = input.take(HEAD as u64).read_to_end(&mut head);
        let mut whole = head.as_slice().chain(input);
        if let Some(decoder) = decoder_for(&head) {
            let mut decoded = self.metered(decoder(Box::new(whole))?, false);
            self.unpack(name, &mut decoded, nesting + 1)
        } else if is_zip(&head) {
            if is_checkpoint(&head) {
                return Ok(());
            }
            let mut bytes = Vec::new();
            read_all(&mut whole, MAX_INNER_ZIP, &mut bytes).map_err(io::Error::other)?;
            self.zip(name, Cursor::new(bytes), nesting)
        } else if head.get(257..262) == Some(b"ustar") {
            self.tar(name, &mut whole, nesting)
        } else if steps::recognises(&head) || self.depth == Depth::Numbers {
            if steps::recognises(&head) && self.depth == Depth::Numbers {
                self.result.numbers.extend(steps::read(&mut whole));
            }
            Ok(())
        } else if let Some(format) = FORMATS.iter().find(|format| (format.recognises)(&head)) {
            if size > Some(format.max_bytes) {
                return Err(io::Error::other(FileProblem::TooLarge {
                    megabytes: format.max_bytes >> 20,
                }));
            }
            let traces = (format.read)(&mut whole, self.depth).map_err(io::Error::other)?;
            if traces.is_empty() {
                self.result.skipped.push(Gap {
                    file: name.to_owned(),
                    problem: FileProblem::NoTrace,
                });
            }
            for mut trace in traces {
                trace.files = vec![name.to_owned()];
                for gap in &mut trace.gaps {
                    name.clone_into(&mut gap.file);
                }
                self.pool.share(&mut trace.stream);
                self.result.traces.push(trace);
            }
            Ok(())
        } else if log::recognises(&head) {
            self.result.logs.push(log::read(name, &mut whole)?);
            Ok(())
        } else {
            head_read?;
            let problem = if head.is_empty() {
                FileProblem::Empty
            } else {
                FileProblem::UnknownFormat
            };
            self.result.skipped.push(Gap {
                file: name.to_owned(),
                problem,
            });
            Ok(())
        }
    }

    /// Nothing is written to disk, so a member's path is only ever a label.
    fn tar(&mut self, name: &str, input: &mut dyn Read, nesting: u32) -> io::Result<()> {
        for entry in tar::Archive::new(input).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                let member = format!("{name}/{}", String::from_utf8_lossy(&entry.path_bytes()));
                self.next_size = Some(entry.size());
                self.contents(&member, &mut entry, nesting + 1);
            }
        }
        Ok(())
    }

    fn zip(&mut self, name: &str, input: impl Read + Seek, nesting: u32) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(input)
            .map_err(|error| io::Error::other(FileProblem::DamagedZip(error.to_string())))?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            let member = format!("{name}/{}", String::from_utf8_lossy(entry.name_raw()));
            if entry.is_file() && !member.contains("/__MACOSX/") {
                self.next_size = Some(entry.size());
                self.contents(&member, &mut self.metered(entry, false), nesting + 1);
            }
        }
        Ok(())
    }
}

type Stream<'a> = Box<dyn Read + 'a>;
type Decoder = for<'a> fn(Stream<'a>) -> io::Result<Stream<'a>>;

/// For a compressed file, or for text in UTF-16.
fn decoder_for(head: &[u8]) -> Option<Decoder> {
    Some(match head {
        [0x1f, 0x8b, ..] => |input| Ok(Box::new(MultiGzDecoder::new(input))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => |input| Ok(Box::new(zstd::Decoder::new(input)?)),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            |input| Ok(Box::new(MultiBzDecoder::new(input)))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => |input| {
            let decoder = liblzma::stream::Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?;
            Ok(Box::new(XzDecoder::new_stream(input, decoder)))
        },
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => |input| Ok(Box::new(DecodeReaderBytes::new(input))),
        _ => return None,
    })
}

fn is_zip(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04")
}

/// `torch.save` writes zips, often huge, that open with this member.
fn is_checkpoint(head: &[u8]) -> bool {
    super::contains(&head[..head.len().min(256)], "/data.pkl")
}
